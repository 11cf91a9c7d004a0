package daemon

import (
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/backoff"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// lane bounds the jobs of one kind that are under way. Each kind has its own,
// so that a rollout never stands between a gated node and its pods.
//
// A lane starts one job at a time and widens with each success. A failure
// narrows it again and closes it for a moment: what refuses one pod is likely
// to refuse thousands.
type lane struct {
	widest, width, running int
	failures               int
	closedUntil            time.Time

	// Waiting nodes had a job when there was no room. They are planned afresh
	// when there is, so no job is ever older than its writes.
	gated, others []string
	queued        sets.Set[string]
}

var laneBackoff = backoff.Doubling{First: 10 * time.Millisecond, Most: time.Second}

type lanes struct{ fill, upkeep, roll lane }

func newLanes() lanes {
	open := func(widest int) lane { return lane{widest: widest, width: 1, queued: sets.New[string]()} }
	return lanes{fill: open(16), upkeep: open(16), roll: open(16)}
}

func (ls *lanes) all() []*lane { return []*lane{&ls.fill, &ls.upkeep, &ls.roll} }

// takeWaiting returns the waiting nodes that have room now.
func (ls *lanes) takeWaiting(now time.Time) sets.Set[string] {
	nodes := sets.New[string]()
	for _, l := range ls.all() {
		nodes.Insert(l.next(now)...)
	}
	return nodes
}

// nextRoom is when a waiting node gets room without any job ending, or zero.
func (ls *lanes) nextRoom() time.Time {
	var next time.Time
	for _, l := range ls.all() {
		if l.queued.Len() > 0 && l.running < l.width {
			next = view.Sooner(next, view.Latest(l.closedUntil, time.Now()))
		}
	}
	return next
}

func (ls *lanes) of(purpose plan.Purpose) *lane {
	switch {
	case purpose == plan.Fill:
		return &ls.fill
	case purpose.Rolls():
		return &ls.roll
	default:
		return &ls.upkeep
	}
}

func (l *lane) room(now time.Time) int {
	if now.Before(l.closedUntil) {
		return 0
	}
	return max(0, l.width-l.running)
}

func (l *lane) finish(outcome plan.Outcome, now time.Time) {
	l.running--
	// A conflict is one pod's news, and no sign of trouble.
	if outcome.Refusal == plan.NoSetback && (!outcome.Failed || len(outcome.Changed) > 0) {
		l.width, l.failures = min(l.width+1, l.widest), 0
		return
	}
	l.failures++
	l.width, l.closedUntil = 1, now.Add(laneBackoff.After(l.failures))
}

func (l *lane) wait(node string, gated bool) {
	switch {
	case l.queued.Has(node):
	case gated:
		l.gated = append(l.gated, node)
	default:
		l.others = append(l.others, node)
	}
	l.queued.Insert(node)
}

// next takes as many waiting nodes as there is room for, gated ones first.
func (l *lane) next(now time.Time) []string {
	var taken []string
	for _, queue := range []*[]string{&l.gated, &l.others} {
		n := min(l.room(now)-len(taken), len(*queue))
		taken, *queue = append(taken, (*queue)[:n]...), (*queue)[n:]
	}
	l.queued.Delete(taken...)
	return taken
}
