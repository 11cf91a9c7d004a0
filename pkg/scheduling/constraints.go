// Package scheduling answers whether a daemon pod may start or stay on a node,
// and why not. It does no I/O.
package scheduling

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/klog/v2"
	daemonutil "k8s.io/kubernetes/pkg/controller/daemon/util"
)

// Reason names the first check that a node fails.
type Reason string

// The reasons, in the order of their checks.
const (
	Fits             Reason = ""
	WrongNodeName    Reason = "WrongNodeName"
	SelectorMismatch Reason = "SelectorMismatch"
	AffinityMismatch Reason = "AffinityMismatch"
	UntoleratedTaint Reason = "UntoleratedTaint"
)

// Fit is the answer for one node. Start implies Stay.
type Fit struct {
	Start  bool // a new pod may be placed there
	Stay   bool // a pod that is there may go on running
	Reason Reason
	Taint  *corev1.Taint // set for UntoleratedTaint
}

// Selected reports whether the pod is meant for the node, taints aside.
func (f Fit) Selected() bool { return f.Reason == Fits || f.Reason == UntoleratedTaint }

func (f Fit) String() string {
	switch f.Reason {
	case WrongNodeName:
		return "the pod's nodeName is another node"
	case SelectorMismatch:
		return "the pod's nodeSelector excludes the node"
	case AffinityMismatch:
		return "the pod's node affinity excludes the node"
	case UntoleratedTaint:
		return fmt.Sprintf("the pod does not tolerate the taint %s", f.Taint.ToString())
	default:
		return "the pod fits the node"
	}
}

// Constraints are a pod's essential checks: node name, selector, affinity and
// taints. Room is not among them; the scheduler and the kubelet judge that.
type Constraints struct {
	nodeName    string
	selector    nodeaffinity.RequiredNodeAffinity
	affinity    nodeaffinity.RequiredNodeAffinity
	tolerations []corev1.Toleration
}

// For prepares the constraints of a DaemonSet's pod spec, once for many nodes.
// They include the tolerations that Kubernetes gives every daemon pod.
func For(spec *corev1.PodSpec) Constraints {
	defaulted := corev1.PodSpec{HostNetwork: spec.HostNetwork, Tolerations: spec.Tolerations}
	daemonutil.AddOrUpdateDaemonPodTolerations(&defaulted)
	return Constraints{
		nodeName:    spec.NodeName,
		selector:    nodeaffinity.NewRequiredNodeAffinity(spec.NodeSelector, nil),
		affinity:    nodeaffinity.NewRequiredNodeAffinity(nil, spec.Affinity),
		tolerations: defaulted.Tolerations,
	}
}

// Tolerating returns the constraints of the same pod with more tolerations.
func (c Constraints) Tolerating(more ...corev1.Toleration) Constraints {
	c.tolerations = slices.Concat(c.tolerations, more)
	return c
}

// Tolerates reports whether the pod tolerates the taint.
func (c Constraints) Tolerates(taint *corev1.Taint) bool { return Tolerates(c.tolerations, taint) }

// Check judges one node.
func (c Constraints) Check(node *corev1.Node) Fit {
	if c.nodeName != "" && c.nodeName != node.Name {
		return Fit{Reason: WrongNodeName}
	}
	// A term that cannot be parsed matches nothing, here as in the scheduler.
	if matches, _ := c.selector.Match(node); !matches {
		return Fit{Reason: SelectorMismatch}
	}
	if matches, _ := c.affinity.Match(node); !matches {
		return Fit{Reason: AffinityMismatch}
	}
	fit := Fit{Start: true, Stay: true}
	for i := range node.Spec.Taints {
		taint := &node.Spec.Taints[i]
		evicts := taint.Effect == corev1.TaintEffectNoExecute
		if !evicts && taint.Effect != corev1.TaintEffectNoSchedule || Tolerates(c.tolerations, taint) {
			continue
		}
		if evicts {
			return Fit{Reason: UntoleratedTaint, Taint: taint}
		}
		if fit.Start {
			fit = Fit{Stay: true, Reason: UntoleratedTaint, Taint: taint}
		}
	}
	return fit
}

// Tolerates reports whether any of the tolerations covers the taint. The
// operators Lt and Gt count: an apiserver stores them only where they are on.
func Tolerates(tolerations []corev1.Toleration, taint *corev1.Taint) bool {
	for i := range tolerations {
		if tolerations[i].ToleratesTaint(klog.Logger{}, taint, true) {
			return true
		}
	}
	return false
}
