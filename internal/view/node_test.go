package view

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestATaintIsNeverDatedTooEarly(t *testing.T) {
	second := func(n int64) time.Time { return time.Unix(1e9+n, 0) }
	node := func(written int64, taints ...corev1.Taint) *corev1.Node {
		n := &corev1.Node{ObjectMeta: metav1.ObjectMeta{CreationTimestamp: metav1.NewTime(second(0))}, Spec: corev1.NodeSpec{Taints: taints}}
		if written >= 0 {
			n.ManagedFields = []metav1.ManagedFieldsEntry{{Time: &metav1.Time{Time: second(written)}, FieldsV1: metav1.NewFieldsV1(`{"f:spec":{"f:taints":{}}}`)}}
		}
		return n
	}
	gate := corev1.Taint{Key: "gate"}
	for name, c := range map[string]struct {
		previous *Node
		node     *corev1.Node
		want     time.Time
	}{
		"joined with it":            {nil, node(0, gate), time.Time{}},
		"written while we were off": {nil, node(50, gate), second(51)},
		"nothing to go by":          {nil, node(-1, gate), second(100)},
		"seen to arrive":            {OfNode(node(0), nil, second(1)), node(0, gate), second(100)},
		"another taint came since":  {OfNode(node(0, gate), nil, second(1)), node(90, gate, corev1.Taint{Key: "other"}), time.Time{}},
	} {
		if got := OfNode(c.node, c.previous, second(100)).TaintedLate[gate.Key]; !got.Equal(c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestLineLeavesNothingForATerminalToRun(t *testing.T) {
	if got := Line("a\x1b[2J\r\n\tb\u009b"); got != "a [2J b" {
		t.Errorf("got %q", got)
	}
}
