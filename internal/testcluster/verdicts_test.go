package testcluster

import (
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// Each story is of one node, which had v1, and of a release of v2 with a deadline of a minute.
func TestTheWatcherSeesEachPromiseBreak(t *testing.T) {
	in, err := config.Parse(&corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Namespace: Namespace},
		Data:       Files("rollout: {progressDeadline: 1m}", DaemonSet("agent", "v2")),
	})
	if err != nil {
		t.Fatal(err)
	}
	ago := func(minutes time.Duration) time.Time { return time.Now().Add(-minutes * time.Minute) }
	var (
		old        = &life{image: "v1", born: ago(60), readyAt: ago(60), deleted: ago(20), servedLast: true}
		working    = &life{image: "v2", born: ago(20), readyAt: ago(20), readyVersion: 5, servedLast: true}
		failing    = &life{image: "v2", born: ago(20), failingSince: ago(20)}
		givenUp    = &life{image: "v2", born: ago(20), failingSince: ago(20), deleted: ago(18)}
		restored   = &life{image: "v1", born: ago(18), readyAt: ago(18), servedLast: true}
		failingToo = &life{image: "v1", born: ago(18), failingSince: ago(18)}
		reported   = []report{{version: 10, at: ago(1), stored: "v2", input: in.DaemonSets[0]}}
	)
	node := &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: "node", ResourceVersion: "1"},
		Status:     corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}},
	}
	for name, c := range map[string]struct {
		lives                  []*life
		rollbacks, completions []report
		broken                 string
	}{
		"complete":                           {lives: []*life{old, working}, completions: reported},
		"complete with no new pod":           {lives: []*life{old}, completions: reported, broken: "Caught"},
		"rolled back on evidence":            {lives: []*life{old, givenUp, restored}, rollbacks: reported},
		"rolled back with no experiment":     {lives: []*life{old, failing}, rollbacks: reported, broken: "Fair"},
		"rolled back for a bad node":         {lives: []*life{old, givenUp, failingToo}, rollbacks: reported, broken: "Fair"},
		"standing beside a bad node":         {lives: []*life{old, givenUp, failingToo}},
		"standing in spite of evidence":      {lives: []*life{old, givenUp, restored}, broken: "Caught"},
		"a failing pod is left as it stands": {lives: []*life{old, failing}, broken: "Restored"},
	} {
		p := &Promises{cluster: &Cluster{apiserver: &apiserver{}}, input: in}
		v := &verdicts{
			lives: map[string][]*life{node.Name: c.lives}, rollbacks: c.rollbacks, completions: c.completions,
			failed: c.rollbacks != nil, stored: "v2", storedAt: ago(20), previous: "v1",
		}
		nodes := []*corev1.Node{node}
		found := slices.Concat(p.unfair("agent", v), p.uncaught("agent", v, nodes), p.unrestored("agent", v, nodes))
		if promise, _, _ := strings.Cut(strings.Join(found, "; "), ":"); promise != c.broken || len(found) > 1 {
			t.Errorf("%s: got %q, want a break of %q", name, found, c.broken)
		}
	}
}
