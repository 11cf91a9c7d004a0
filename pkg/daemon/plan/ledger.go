package plan

import (
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/resourceversion"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// Memo is what we remember of a node between plans, and forget at a restart.
type Memo struct {
	Node types.UID
	// Down is since when the node has had no Ready pod, through any number of pods.
	Down time.Time
	// Fill and Replace are the tries to give the node a first pod, and a new one.
	Fill, Replace Tries
	// Errors counts jobs that failed in a row for no reason of the pod's.
	Errors    int
	NextWrite time.Time
}

// Tries are the attempts with one revision since a pod of it was last Ready.
type Tries struct {
	Revision    RevisionID
	Count       int
	First, Next time.Time
	Setback     Setback
	Message     string
}

// Setback is how the last try came to nothing.
type Setback string

// The setbacks.
const (
	NoSetback Setback = ""
	Refused   Setback = "PodRefused"  // by admission
	NoRoom    Setback = "NoRoom"      // on the node, or in the namespace's quota
	Rejected  Setback = "PodRejected" // by the kubelet
)

func doubled(first time.Duration, times int, most time.Duration) time.Duration {
	return min(first<<min(max(times-1, 0), 20), most)
}

func (t *Tries) count(revision RevisionID, now time.Time) {
	if t.Revision != revision || t.First.IsZero() {
		*t = Tries{Revision: revision, First: now}
	}
	t.Count++
	t.Next = now.Add(doubled(time.Second, t.Count, time.Minute))
}

func (t *Tries) fail(setback Setback, message string, now time.Time) {
	if t.First.IsZero() {
		t.count(t.Revision, now)
	}
	t.Setback, t.Message = setback, message
	switch setback {
	case NoRoom:
		t.Next = now.Add(doubled(15*time.Second, t.Count, 5*time.Minute))
	// Asking again costs one request and no pod, and a gated node may be waiting.
	case Refused:
		t.Next = now.Add(doubled(time.Second, t.Count, 10*time.Second))
	default:
	}
}

// Outcome is what came of a job.
type Outcome struct {
	// Tried is set if the apiserver took or refused the job's new pod.
	Tried bool
	// Refusal is Refused or NoRoom if admission refused it, with its Message.
	Refusal Setback
	Message string
	// Failed is set if a write failed in any other way.
	Failed bool
	// Denied is set too if that was for want of a permission, which says nothing of the release.
	Denied bool

	// Version is a resource version at which all of the job's creates and patches show.
	Version string
	// Deleted and Changed are pods, as the job saw them, that are known to be so by now.
	Deleted, Changed []*view.Pod
}

// shownBy reports whether a cache has caught up with the job.
func (o *Outcome) shownBy(pods []*view.Pod, cacheVersion string) bool {
	if o.Version != "" {
		if order, err := resourceversion.CompareResourceVersion(cacheVersion, o.Version); err != nil || order < 0 {
			return false
		}
	}
	return !slices.ContainsFunc(pods, func(cached *view.Pod) bool {
		unchanged := func(was *view.Pod) bool {
			return was.UID == cached.UID && was.ResourceVersion == cached.ResourceVersion
		}
		undeleted := func(was *view.Pod) bool { return unchanged(was) || was.UID == cached.UID && !cached.Terminating() }
		return slices.ContainsFunc(o.Changed, unchanged) || slices.ContainsFunc(o.Deleted, undeleted)
	})
}

// Ledger tracks, node by node, the writes that a cache may not show yet, and
// keeps the memos. Its zero value is ready to use, by one goroutine at a time.
type Ledger struct {
	memos   map[string]Memo
	flights map[string]flight
}

type flight struct {
	purpose Purpose
	outcome *Outcome // nil while the job runs
}

// Annotate fills in a site's Memo and Busy. The cache's version must have been
// read before the site's pods were.
func (l *Ledger) Annotate(site *Site, cacheVersion string) {
	site.Memo = l.memos[site.Name]
	f, found := l.flights[site.Name]
	if found && f.outcome != nil && f.outcome.shownBy(site.Pods, cacheVersion) {
		delete(l.flights, site.Name)
	} else {
		site.Busy = f.purpose
	}
}

// Nodes lists, in any order and perhaps twice, the nodes that a whole snapshot
// must include even if they and their pods are gone.
func (l *Ledger) Nodes() []string {
	return slices.AppendSeq(slices.Collect(maps.Keys(l.memos)), maps.Keys(l.flights))
}

// Memo is what is remembered of a node.
func (l *Ledger) Memo(node string) Memo { return l.memos[node] }

// Remember keeps a plan's memos.
func (l *Ledger) Remember(plan Plan) {
	for node, memo := range plan.Memos {
		l.set(node, memo)
	}
}

func (l *Ledger) set(node string, memo Memo) {
	if l.memos == nil {
		l.memos = map[string]Memo{}
	}
	if l.memos[node] = memo; memo == (Memo{}) {
		delete(l.memos, node)
	}
}

// Begin must be called before a job's first write.
func (l *Ledger) Begin(job Job) {
	if l.flights == nil {
		l.flights = map[string]flight{}
	}
	l.flights[job.Node] = flight{purpose: job.Purpose}
}

// Finish must be called only when the fate of each write is known: after a
// lost reply, the pod has to be read back first.
func (l *Ledger) Finish(job Job, outcome Outcome, now time.Time) {
	l.flights[job.Node] = flight{purpose: job.Purpose, outcome: &outcome}
	memo := l.memos[job.Node]
	if outcome.Failed {
		memo.Errors++
		memo.NextWrite = now.Add(doubled(100*time.Millisecond, memo.Errors, 15*time.Second))
	} else {
		memo.Errors, memo.NextWrite = 0, time.Time{}
	}
	if outcome.Tried {
		tries := &memo.Replace
		if job.Purpose == Fill {
			tries = &memo.Fill
		}
		memo.Node = job.NodeUID
		tries.count(job.Steps[0].Revision.ID, now)
		switch {
		case outcome.Refusal != NoSetback:
			tries.fail(outcome.Refusal, outcome.Message, now)
		// A surge that is tried again has yet to show that the node has changed.
		case job.Purpose != Surge || tries.Setback == Refused:
			tries.Setback, tries.Message = NoSetback, ""
		}
	}
	l.set(job.Node, memo)
}
