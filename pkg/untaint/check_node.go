package untaint

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// The reasons of a node that cannot be judged yet, or any more.
const (
	NodeUnreachable Reason = "NodeUnreachable"
	NodeStarting    Reason = "NodeStarting"
)

var nodeReasons = []advised{
	{NodeUnreachable, "Check the machine and its kubelet. The taint goes by itself when the kubelet reports again."},
	{NodeStarting, "Wait: the taint goes by itself when the node has started. If it stays, check the kubelet, the cloud provider, and that the network plugin tolerates the gate."},
}

var (
	// networkTaints stay until the network plugin runs, which may itself be waiting for the gate.
	networkTaints = []string{corev1.TaintNodeNotReady, corev1.TaintNodeNetworkUnavailable}
	// labellingTaints stay until the cloud provider or Karpenter has labelled the node.
	labellingTaints = []string{"node.cloudprovider.kubernetes.io/uninitialized", "karpenter.sh/unregistered"}
	// passingTaints are not for a person to remove or to tolerate.
	passingTaints = slices.Concat([]string{corev1.TaintNodeUnreachable}, labellingTaints, networkTaints)
)

func isPassing(taint corev1.Taint) bool { return slices.Contains(passingTaints, taint.Key) }

func passingTolerations() []corev1.Toleration {
	tolerations := make([]corev1.Toleration, len(passingTaints))
	for i, key := range passingTaints {
		tolerations[i] = corev1.Toleration{Key: key, Operator: corev1.TolerationOpExists}
	}
	return tolerations
}

// passingTaint returns the key of the first of [passingTaints] that the node has, or "".
func passingTaint(node *view.Node) string {
	for _, key := range passingTaints {
		if slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == key }) {
			return key
		}
	}
	return ""
}

// labelWait is how long a new node that lacks only its network is taken to be getting labels still.
// It cannot be for ever: the network plugin may be waiting for the gate.
const labelWait = 2 * time.Minute

func labelsDue(node *view.Node) time.Time { return node.CreationTimestamp.Add(labelWait) }

// labelsMayCome reports whether the node is starting, and a label that it lacks would give it more to wait for.
func labelsMayCome(snapshot Snapshot, checked results) bool {
	node := snapshot.Node
	starting := slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool {
		return slices.Contains(labellingTaints, t.Key) || slices.Contains(networkTaints, t.Key) && !node.Marks.Passed() && snapshot.Now.Before(labelsDue(node))
	})
	unmatched := func(r config.Rule) bool { return r.Waits() && !r.Nodes.Matches(node.Labels) }
	return starting && (checked.some(func(r result) bool { return r.skipped }) || slices.ContainsFunc(snapshot.Gate.Rules, unmatched))
}

// checkNode fails for a node that is starting or unreachable, unless it passes every other
// check with nothing left out. Holding that one could keep its network from ever starting.
func checkNode(snapshot Snapshot, others results) result {
	taint, first := passingTaint(snapshot.Node), others.first()
	if taint == "" || first == nil && !labelsMayCome(snapshot, others) {
		return result{}
	}
	next := "it may not have all its labels yet"
	if first != nil {
		next = first.Subject + ": " + first.Message
	}
	subject := "Node " + snapshot.Node.Name
	if taint == corev1.TaintNodeUnreachable {
		r := fact(subject, "its kubelet reports", NodeUnreachable, fmt.Sprintf("its kubelet has stopped reporting; %s", next))
		r.phase = Blocked
		return r
	}
	return fact(subject, "it has finished starting", NodeStarting, fmt.Sprintf("it is still starting (%s); %s", taint, next))
}
