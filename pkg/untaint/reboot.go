package untaint

import (
	"time"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// reportWithin is how long a kubelet whose node is Ready may take to correct the status of its
// pods. A status that it has left alone for that long is right, so no node waits for ever
// because its pod's report reached us before the news of its reboot.
const reportWithin = time.Minute

// hasRebooted reports whether the node has rebooted since it last passed the gate, as far as we know.
func hasRebooted(node *view.Node) bool {
	passed, current := node.Marks.BootID, node.Status.NodeInfo.BootID
	return current != "" && passed != current && (passed != "" || !node.Reboot.Seen.IsZero())
}

// fromEarlierBoot reports whether a pod's status may be from before the node's reboot.
func (s Snapshot) fromEarlierBoot(pod *view.Pod) bool {
	switch {
	case !hasRebooted(s.Node):
		return false
	case s.Node.Reboot.Seen.IsZero():
		return s.Node.Dead
	default:
		return !pod.ReportedAfter(s.Node.Reboot) && !s.kubeletCaughtUp()
	}
}

// catchUp is when every pod's status can be believed, or zero while the node is not Ready.
func catchUp(node *view.Node) time.Time {
	if node.AliveSince.IsZero() {
		return time.Time{}
	}
	return view.Latest(node.AliveSince, node.Reboot.Seen).Add(reportWithin)
}

func (s Snapshot) kubeletCaughtUp() bool {
	at := catchUp(s.Node)
	return !at.IsZero() && !s.Now.Before(at)
}
