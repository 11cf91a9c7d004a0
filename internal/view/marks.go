package view

import (
	corev1 "k8s.io/api/core/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
)

// Marks are the gate's annotations on a node. Each is empty if the node lacks it.
type Marks struct {
	// BootID is the boot in which the node last passed the gate.
	BootID string
	// Taint is the KEY=VALUE that was last removed from the node.
	Taint string
	// Regated says why we have gated the node again.
	Regated RegateCause
	// Suspended is set from when a person opens the node until its required pods are Ready.
	Suspended bool
}

// Passed reports whether the node has been opened, or has been seen to need no gate.
func (m Marks) Passed() bool { return m.BootID != "" || m.Taint != "" }

// RegateCause is why an open node is gated again.
type RegateCause string

// The causes.
const (
	AfterReboot  RegateCause = "Reboot"
	AfterUnready RegateCause = "Unready"
)

// MarksOf reads the marks of a node as the apiserver has it.
func MarksOf(node *corev1.Node) Marks {
	annotations := node.Annotations
	return Marks{
		BootID: annotations[names.BootID], Taint: intern(annotations[names.RemovedTaint]),
		Regated: RegateCause(annotations[names.Regated]), Suspended: annotations[names.RegateSuspended] != "",
	}
}

// Annotations is the part of a merge patch that gives a node exactly these marks. Nil removes an annotation.
func (m Marks) Annotations() map[string]*string {
	values := map[string]string{names.BootID: m.BootID, names.RemovedTaint: m.Taint, names.Regated: string(m.Regated), names.RegateSuspended: ""}
	if m.Suspended {
		values[names.RegateSuspended] = "true"
	}
	annotations := map[string]*string{}
	for name, value := range values {
		annotations[name] = nil
		if value != "" {
			annotations[name] = &value
		}
	}
	return annotations
}
