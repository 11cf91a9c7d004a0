package view

import (
	"bytes"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
)

// Reboot is a change of a node's boot ID that a controller saw. It is zero if none did.
type Reboot struct {
	// Seen is by our clock. Written is by the apiserver's, and zero if that is not known.
	Seen, Written time.Time
}

// rebootOf is given the last view of the same node, or nil.
func rebootOf(node *corev1.Node, previous *Node, now time.Time) Reboot {
	if previous == nil {
		if MarksOf(node).Regated != AfterReboot {
			return Reboot{}
		}
		// An earlier leader saw it, and gated the node soon after.
		reboot := Reboot{Seen: now, Written: lastWrite(node, "f:bootID")}
		if gated := lastWrite(node, "f:"+names.Regated); !gated.IsZero() && gated.Before(reboot.Written) {
			reboot.Written = gated
		}
		return reboot
	}
	before, after := previous.Status.NodeInfo.BootID, node.Status.NodeInfo.BootID
	if before == after || before == "" || after == "" {
		return previous.Reboot
	}
	return Reboot{Seen: now, Written: lastWrite(node, "f:bootID")}
}

// lastWrite is when the owner of a field last changed any of its fields, or zero if that is not known.
func lastWrite(node *corev1.Node, field string) (written time.Time) {
	for _, entry := range node.ManagedFields {
		if entry.Time != nil && entry.FieldsV1 != nil && bytes.Contains(entry.FieldsV1.GetRawBytes(), []byte(`"`+field+`"`)) {
			written = Latest(written, entry.Time.Time)
		}
	}
	return written
}

// ReportedAfter reports whether the pod's status is newer than a reboot. Nodes and pods
// come by different watches, so we can see them in the wrong order. The apiserver's
// times cannot be in the wrong order, so they decide, unless they are in the same second.
func (p *Pod) ReportedAfter(reboot Reboot) bool {
	if p.Reported.IsZero() || reboot.Written.IsZero() || p.Reported.Equal(reboot.Written) {
		return p.Heard.After(reboot.Seen)
	}
	return p.Reported.After(reboot.Written)
}
