package plan

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/resourceversion"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/backoff"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// Outcome is what came of a job.
type Outcome struct {
	// Steps is how many of the job's steps were done.
	Steps int
	// Tried is set if the apiserver took or refused the job's new pod.
	Tried bool
	// Refusal is Refused or NoRoom if admission refused it, with its Message.
	Refusal Setback
	Message string
	// Deferred is set if the job went on without its new pod, as [Step.Deferrable] allows.
	Deferred bool
	// Failed is set if a write failed in any other way.
	Failed bool
	// Error says why, unless it was only that the pod had changed.
	Error string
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

// Ended notes that a kubelet has ended a pod. The built-in controller deletes
// such a pod at once, so no snapshot may ever show it.
func (l *Ledger) Ended(pod *view.Pod) {
	memo := l.memos[pod.Node]
	memo.ended = pod
	l.set(pod.Node, memo)
}

func (l *Ledger) set(node string, memo Memo) {
	if l.memos == nil {
		l.memos = map[string]Memo{}
	}
	l.memos[node] = memo
	if memo == (Memo{}) {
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

var errorBackoff = backoff.Doubling{First: 100 * time.Millisecond, Most: 15 * time.Second}

// Finish must be called only when the fate of each write is known: after a
// lost reply, the pod has to be read back first.
func (l *Ledger) Finish(job Job, outcome Outcome, now time.Time) {
	l.flights[job.Node] = flight{purpose: job.Purpose, outcome: &outcome}
	memo := l.memos[job.Node]
	if outcome.Failed {
		memo.Errors++
		memo.NextWrite = now.Add(errorBackoff.After(memo.Errors))
	} else {
		memo.Errors, memo.NextWrite = 0, time.Time{}
	}
	if outcome.Error != "" {
		memo.failedWrites.add(outcome.Error, now)
	}
	// Another machine may have taken the node's name meanwhile.
	memo.Node = cmp.Or(memo.Node, job.NodeUID)
	if memo.Node == job.NodeUID && outcome.Tried {
		memo.noteTry(job, &outcome, now)
	}
	l.set(job.Node, memo)
}

// noteTry is for a job whose first step was to create a pod, or to ask admission about one.
func (m *Memo) noteTry(job Job, outcome *Outcome, now time.Time) {
	create := job.Steps[0]
	switch job.Purpose {
	case Fill:
		m.Fill.count(create.Revision.ID, outcome, now)
	case Restore:
		m.restore.count(create.Revision.ID, outcome, now)
	case Probe:
		m.noteProbe(outcome, now)
	case PrePull:
		m.pull.noteCreate(create.Revision.ID, outcome, now)
	// The pod was owed. It stays in the memo, and so in the budget, until the cache shows the job.
	case Upkeep:
		m.owedTried = true
	default:
		// Admission may be refusing every pod for a while. The next try starts with a pre-pull again.
		if outcome.Refusal == Refused && m.pull.refused {
			m.pull = prePull{}
		}
		before := m.Replace
		m.Replace.count(create.Revision.ID, outcome, now)
		// A surge that is tried again has yet to show that the node has changed.
		if job.Purpose == Surge && outcome.Refusal == NoSetback && !before.notAdmitted() && before.Revision == m.Replace.Revision {
			m.Replace.Setback, m.Replace.Message = before.Setback, before.Message
		}
	}
	// The new pod may be gone before a snapshot shows it, and the node must still use its slot.
	tookOldPod := outcome.Steps > 1 || len(outcome.Deleted) > 0
	if create.Waits && outcome.Refusal == NoSetback && tookOldPod {
		m.origin = create.Origin
		if outcome.Deferred {
			m.owed = &create
		}
	}
}

func (m *Memo) noteProbe(outcome *Outcome, now time.Time) {
	if outcome.Failed {
		return
	}
	previousAdmitted := outcome.Steps > 0
	m.refusedAlone = previousAdmitted && outcome.Refusal == Refused
	if m.refusedAlone {
		return
	}
	// The refusal has ended, or is not the release's own. Its deadline starts again.
	for _, t := range []*Tries{&m.Fill, &m.Replace} {
		t.refusedSince = since(now, t.Setback == Refused, now)
	}
}

func (t *Tries) count(revision RevisionID, outcome *Outcome, now time.Time) {
	if t.Revision != revision || t.First.IsZero() || t.notAdmitted() && outcome.Refusal == NoSetback {
		*t = Tries{Revision: revision, First: now}
	}
	t.Count++
	t.Setback, t.Message, t.quota = outcome.Refusal, outcome.Message, outcome.Refusal == NoRoom
	t.refusedSince = since(t.refusedSince, outcome.Refusal == Refused, now)
	if t.notAdmitted() {
		t.Next = now.Add(refusalBackoff.After(t.Count))
	} else {
		t.Next = now.Add(podBackoff.After(t.Count))
	}
}
