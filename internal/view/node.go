package view

import (
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
)

// Node is what we know of a node.
type Node struct {
	corev1.Node // name, UID, version, labels, timestamps, taints, allocatable resources and boot ID

	// Dead is set when the Ready condition is there and not true.
	Dead bool
	// Silent is set too if the kubelet has stopped reporting. Otherwise it runs, and may only lack its network.
	Silent bool
	// TaintedLate says, by key, when each taint came that the node did not join
	// with. A time may be later than the truth, and is never earlier.
	TaintedLate map[string]time.Time
	// AliveSince is since when we have seen the node not Dead, by our clock. It is zero while it is.
	AliveSince time.Time
	Reboot     Reboot
	Marks      Marks

	conditions []condition
}

type condition struct {
	kind   corev1.NodeConditionType
	status corev1.ConditionStatus
}

// Condition is the status of one of the node's conditions, or empty if it has none of that type.
func (n *Node) Condition(kind corev1.NodeConditionType) corev1.ConditionStatus {
	for _, c := range n.conditions {
		if c.kind == kind {
			return c.status
		}
	}
	return ""
}

// Same reports whether two views of a node differ by heartbeats at most.
func (n *Node) Same(other *Node) bool {
	return n.UID == other.UID && slices.Equal(n.conditions, other.conditions) && maps.Equal(n.Labels, other.Labels) &&
		n.Marks == other.Marks && n.Status.NodeInfo.BootID == other.Status.NodeInfo.BootID &&
		equality.Semantic.DeepEqual(n.Spec.Taints, other.Spec.Taints) &&
		maps.EqualFunc(n.Status.Allocatable, other.Status.Allocatable, resource.Quantity.Equal)
}

// DeepCopyObject shares all that it can, since a view never changes.
func (n *Node) DeepCopyObject() runtime.Object { return new(*n) }

// OfNode makes the view of a node. Previous is the last view of that name, or nil.
func OfNode(node *corev1.Node, previous *Node, now time.Time) *Node {
	n := &Node{Node: corev1.Node{ObjectMeta: meta(&node.ObjectMeta), Spec: corev1.NodeSpec{Taints: node.Spec.Taints}}}
	n.Status.NodeInfo.BootID, n.Marks = node.Status.NodeInfo.BootID, MarksOf(node)
	n.conditions = make([]condition, len(node.Status.Conditions))
	for i, c := range node.Status.Conditions {
		n.conditions[i] = condition{intern(c.Type), intern(c.Status)}
		if c.Type == corev1.NodeReady {
			n.Dead, n.Silent = c.Status != corev1.ConditionTrue, c.Status == corev1.ConditionUnknown
		}
	}
	if previous != nil && previous.UID != node.UID {
		previous = nil
	}
	n.Reboot = rebootOf(node, previous, now)
	switch {
	case n.Dead:
	case previous == nil || previous.Dead:
		n.AliveSince = now
	default:
		n.AliveSince = previous.AliveSince
	}
	// Most nodes report no huge pages and no devices, and those entries would only take memory.
	n.Status.Allocatable = corev1.ResourceList{}
	for name, amount := range node.Status.Allocatable {
		if !amount.IsZero() {
			n.Status.Allocatable[intern(name)] = amount
		}
	}
	for _, taint := range node.Spec.Taints {
		came := now
		switch {
		case previous == nil:
			came = lastTainted(node, now)
		case slices.ContainsFunc(previous.Spec.Taints, func(had corev1.Taint) bool { return had.Key == taint.Key }):
			came = previous.TaintedLate[taint.Key]
		}
		if came.IsZero() {
			continue
		}
		if n.TaintedLate == nil {
			n.TaintedLate = map[string]time.Time{}
		}
		n.TaintedLate[taint.Key] = came
	}
	return n
}

// lastTainted bounds the age of taints that we did not see arrive, or is zero if
// the node joined with them. Taints are one atomic field, so whoever changed any
// of them last owns them all.
func lastTainted(node *corev1.Node, now time.Time) time.Time {
	if len(node.ManagedFields) == 0 {
		return now
	}
	written := lastWrite(node, "f:taints")
	switch {
	case !written.After(node.CreationTimestamp.Time):
		return time.Time{}
	case EndOfSecond(written).After(now):
		return now
	default:
		return EndOfSecond(written)
	}
}

// EndOfSecond is the latest moment that an API timestamp, cut to whole seconds, can stand for.
func EndOfSecond(t time.Time) time.Time { return t.Add(time.Second) }

// CSINode is the drivers that have registered with a node's kubelet.
type CSINode struct {
	metav1.TypeMeta
	metav1.ObjectMeta

	NodeUID types.UID // empty if the object names no owner
	Drivers []string
}

// DeepCopyObject shares all that it can, since a view never changes.
func (c *CSINode) DeepCopyObject() runtime.Object { return new(*c) }

// DriversOn lists the drivers that are registered on a node. The CSINode may be
// nil, and that of an earlier machine of the same name proves nothing.
func (c *CSINode) DriversOn(node *Node) []string {
	if c == nil || c.NodeUID != "" && c.NodeUID != node.UID {
		return nil
	}
	return c.Drivers
}

// OfCSINode makes the view of a CSINode.
func OfCSINode(csi *storagev1.CSINode) *CSINode {
	c := &CSINode{ObjectMeta: metav1.ObjectMeta{Name: csi.Name, ResourceVersion: csi.ResourceVersion}}
	for _, owner := range csi.OwnerReferences {
		if owner.Kind == "Node" {
			c.NodeUID = owner.UID
		}
	}
	for _, driver := range csi.Spec.Drivers {
		c.Drivers = append(c.Drivers, intern(driver.Name))
	}
	return c
}
