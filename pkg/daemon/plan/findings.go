package plan

import (
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
)

// Finding is something that was found out about one node. It is stored because
// the pods that showed it can vanish, and so can the node.
type Finding struct {
	Kind    FindingKind `json:"kind"`
	Node    string      `json:"node"`
	NodeUID types.UID   `json:"nodeUID"`
	// Revision is the one that was being rolled out.
	Revision RevisionID `json:"revision"`
	// Experiment is the start of the experiment that this concludes, if there was one.
	Experiment time.Time `json:"experiment,omitzero"`
	// Lasted is the longest time for which the new pod had worked before that experiment.
	Lasted time.Duration `json:"lasted,omitempty"`
	// Nodes is how many nodes the revision was meant for when a failure was confirmed.
	Nodes   int    `json:"nodes,omitempty"`
	Message string `json:"message,omitempty"`
}

// FindingKind says what was found.
type FindingKind string

// The kinds of finding.
const (
	// Confirmed counts against the revision: it failed on the node, and the previous one did not.
	Confirmed FindingKind = "Confirmed"
	// BadNode is a node on which the previous revision failed too. It outlasts the release.
	BadNode FindingKind = "BadNode"
	// Inconclusive is an experiment whose result may have been a coincidence.
	Inconclusive FindingKind = "Inconclusive"
	// Skipped is a node that a person took out of the release, by `rollout skip`.
	Skipped FindingKind = "Skipped"
)

// NoAnswers counts the latest experiments, in a row, that said nothing about the release.
type NoAnswers struct {
	Count int `json:"count"`
	// Last is the start of the last of them.
	Last time.Time `json:"last"`
}

// withFinding adds a finding, in place of an earlier one of its kind on that node.
func (r Record) withFinding(found Finding) Record {
	// Confirmed failures need no limit of their own: one more than maxFailed ends the release.
	const mostOthers = 500
	r = r.forget(func(f Finding) bool {
		return f.NodeUID == found.NodeUID && f.Kind == found.Kind && (f.Kind != Confirmed || f.Revision == found.Revision)
	})
	r.Findings = append(r.Findings, found)
	surplus := len(r.forget(func(f Finding) bool { return f.Kind == Confirmed }).Findings) - mostOthers
	return r.forget(func(f Finding) bool {
		if f.Kind == Confirmed {
			return false
		}
		surplus--
		return surplus >= 0
	})
}

// recovered notes that a bad node can start pods again. Its experiment stays
// concluded, so that the pod's late success does not count against the release.
func (r Record) recovered(bad Finding) Record {
	r = r.forget(func(f Finding) bool { return f.NodeUID == bad.NodeUID && f.Kind == BadNode })
	bad.Kind, bad.Message = Inconclusive, "the node has recovered"
	return r.withFinding(bad)
}

// withoutNodes forgets nodes that have left the cluster. Their confirmed failures still count.
func (r Record) withoutNodes(gone sets.Set[types.UID]) Record {
	return r.forget(func(f Finding) bool { return f.Kind != Confirmed && gone.Has(f.NodeUID) })
}

func (r Record) withoutSkips() Record {
	return r.forget(func(f Finding) bool { return f.Kind == Skipped })
}

// withoutStaleFailures forgets the confirmed failures of revisions that are not rolled out, and to which no rollback can lead.
func (r Record) withoutStaleFailures() Record {
	return r.forget(func(f Finding) bool {
		isIts := func(revision *Revision) bool { return revision != nil && revision.ID == f.Revision }
		return f.Kind == Confirmed && !isIts(r.Target()) && !isIts(r.Proven) && !isIts(r.Previous)
	})
}

// withoutFailuresOf forgets the confirmed failures of a revision that is tried anew, or given up.
func (r Record) withoutFailuresOf(revision RevisionID) Record {
	return r.forget(func(f Finding) bool { return f.Kind == Confirmed && f.Revision == revision })
}

// inheritFailures makes the confirmed failures of one revision those of another, whose pods are the same.
func (r Record) inheritFailures(from, to RevisionID) Record {
	for _, f := range r.Findings {
		if f.Kind == Confirmed && f.Revision == from {
			f.Revision = to
			r = r.withFinding(f)
		}
	}
	return r
}

// confirmedFailures lists the findings against the target, the oldest first.
func (r Record) confirmedFailures() []Finding {
	target := r.Target().ID
	return r.forget(func(f Finding) bool { return f.Kind != Confirmed || f.Revision != target }).Findings
}

// pardon forgets the findings against the target, for a person who lets a halted release go on.
func (r Record) pardon() Record {
	for _, f := range r.confirmedFailures() {
		f.Kind, f.Message = Inconclusive, "the rollout was resumed"
		r = r.withFinding(f)
	}
	return r.withoutFailuresOf(r.Target().ID)
}

func (r Record) forget(outdated func(Finding) bool) Record {
	r.Findings = slices.DeleteFunc(slices.Clone(r.Findings), outdated)
	return r
}
