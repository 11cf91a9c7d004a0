package view

import (
	"bytes"
	"time"

	corev1 "k8s.io/api/core/v1"
)

// Reboot is a change of a node's boot ID that we saw. It is zero if we saw none.
type Reboot struct {
	// Seen is by our clock. Written is by the apiserver's, and zero if that is not known.
	Seen, Written time.Time
}

func rebootOf(node *corev1.Node, previous *Node, now time.Time) Reboot {
	before, after := previous.Status.NodeInfo.BootID, node.Status.NodeInfo.BootID
	if before == after || before == "" || after == "" {
		return previous.Reboot
	}
	reboot := Reboot{Seen: now}
	for _, entry := range node.ManagedFields {
		if entry.Time != nil && entry.FieldsV1 != nil && bytes.Contains(entry.FieldsV1.GetRawBytes(), []byte(`"f:bootID"`)) {
			reboot.Written = Latest(reboot.Written, entry.Time.Time)
		}
	}
	return reboot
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
