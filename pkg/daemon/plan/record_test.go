package plan

import (
	"fmt"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

var now = time.Unix(1e9, 0)

func revision(name string) *Revision {
	return NewRevision(&corev1.PodTemplateSpec{Spec: corev1.PodSpec{Containers: []corev1.Container{{Image: name}}}}).Named(RevisionID(name))
}

func restarted(r *Revision) *Revision {
	template := r.Template.DeepCopy()
	template.Annotations = map[string]string{"restarted": "now"}
	return NewRevision(template).Named(RevisionID(r.Images()[0] + "+"))
}

func TestEachTransitionLeadsToItsStage(t *testing.T) {
	settled := NewRecord(revision("a"), now).settle("", now)
	trying := settled.Propose(revision("b"), now)
	rolling := trying.promote("", now)
	watching := rolling.settle("", now)
	unfinishedUnderRejected := rolling.Propose(revision("c"), now).rollBack("", now)
	for name, c := range map[string]struct {
		record           Record
		stage            stage
		target, fallback RevisionID
		rejected         bool
	}{
		"a new template":                  {trying, stageCanary, "b", "a", false},
		"promoted":                        {rolling, stageRolling, "b", "a", false},
		"complete":                        {watching, stageWatching, "b", "a", false},
		"past the watch":                  {watching.endWatch(), stageSettled, "b", "", false},
		"under OnDelete":                  {rolling.settleOnDelete(now), stageSettled, "b", "", false},
		"halted":                          {trying.halt("why", now), stageHalted, "b", "a", false},
		"resumed":                         {trying.halt("why", now).resume(), stageCanary, "b", "a", false},
		"a rollback has no fallback":      {watching.rollBack("", now), stageRolling, "a", "", true},
		"retried":                         {watching.rollBack("", now).retry("b", now), stageCanary, "b", "a", false},
		"promoted though rejected":        {trying.rollBack("", now).promote("", now), stageRolling, "b", "a", false},
		"reverted while unfinished":       {rolling.Propose(revision("a"), now).promote("", now), stageRolling, "a", "", false},
		"reverted when complete":          {watching.Propose(revision("a"), now).promote("", now), stageRolling, "a", "b", false},
		"a failed candidate on top":       {unfinishedUnderRejected, stageRolling, "b", "a", true},
		"the one below is halted":         {unfinishedUnderRejected.halt("why", now), stageHalted, "b", "a", true},
		"the one below fails too":         {unfinishedUnderRejected.rollBack("", now), stageRolling, "a", "", true},
		"a restart is a release":          {settled.Restart(restarted, now), stageCanary, "a+", "a", false},
		"and does not revive a rejection": {trying.rollBack("", now).Restart(restarted, now).promote("", now), stageRolling, "a+", "a", true},
	} {
		var fallback RevisionID
		if c.record.Fallback() != nil {
			fallback = c.record.Fallback().ID
		}
		if r := c.record; r.stage() != c.stage || r.Target().ID != c.target || fallback != c.fallback || r.Rejected() != c.rejected {
			t.Errorf("%s: got stage %d, target %q, fallback %q, rejected %t", name, r.stage(), r.Target().ID, fallback, r.Rejected())
		}
	}
}

func TestFindingsLastAsLongAsTheyMatter(t *testing.T) {
	rolling := NewRecord(revision("a"), now).Propose(revision("b"), now).promote("", now)
	for _, kind := range []FindingKind{Confirmed, BadNode, Inconclusive, Skipped} {
		rolling = rolling.withFinding(Finding{Kind: kind, NodeUID: "node", Revision: "b"})
	}
	next := rolling.Propose(revision("c"), now)
	for name, c := range map[string]struct {
		record Record
		want   string
	}{
		"complete":               {rolling.settle("", now).endWatch(), "[Confirmed BadNode Inconclusive Skipped]"},
		"beside a candidate":     {next, "[Confirmed BadNode]"},
		"after that has failed":  {next.rollBack("", now), "[Confirmed BadNode]"},
		"after that is promoted": {next.promote("", now), "[Confirmed BadNode]"},
		"and then retried":       {next.promote("", now).retry("c", now), "[Confirmed]"},
		"and past its watch":     {next.promote("", now).settle("", now).endWatch(), "[BadNode]"},
		"and released anew":      {next.promote("", now).settle("", now).Propose(revision("b"), now), "[BadNode]"},
		"rolled back":            {rolling.rollBack("", now), "[BadNode]"},
		"retried":                {rolling.retry("b", now), "[]"},
	} {
		var kinds []FindingKind
		for _, f := range c.record.Findings {
			kinds = append(kinds, f.Kind)
		}
		if got := fmt.Sprint(kinds); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestOtherFindingsNeverPushOutAConfirmedFailure(t *testing.T) {
	r := NewRecord(revision("a"), now).withFinding(Finding{Kind: Confirmed, NodeUID: "first", Revision: "a"})
	for i := range 600 {
		r = r.withFinding(Finding{Kind: BadNode, NodeUID: types.UID(fmt.Sprint(i))})
	}
	if len(r.Findings) != 501 || len(r.confirmedFailures()) != 1 || r.Findings[1].NodeUID != "100" {
		t.Errorf("got %d findings, starting with %v", len(r.Findings), r.Findings[:2])
	}
}
