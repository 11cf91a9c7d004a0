package plan

import "time"

// failedWrites is a run of jobs on one node whose writes the apiserver would not take. Jobs that
// succeed in between do not end it: a pod may be created and withdrawn again and again.
type failedWrites struct {
	first, last time.Time
	message     string
}

// runEnds is how long after its last failure a run is over. It is longer than any back-off between two tries.
const runEnds = 2 * time.Minute

func (w *failedWrites) add(message string, now time.Time) {
	if now.Sub(w.last) >= runEnds {
		w.first = now
	}
	w.last, w.message = now, message
}

// recentWriteError is the message of the node's last write that failed, if its run is not over.
func (p *planner) recentWriteError(n *nodeState) string {
	if w := &n.memo.failedWrites; w.message != "" && !p.timers.passed(w.last.Add(runEnds)) {
		return w.message
	}
	return ""
}

// writesFail reports whether failing writes have held the node up for more than a moment, and still do.
func (p *planner) writesFail(n *nodeState) bool {
	const moment = 5 * time.Second
	w := &n.memo.failedWrites
	heldUp := n.memo.Errors > 0 || n.progress == outdated
	return heldUp && w.last.Sub(w.first) >= moment && p.recentWriteError(n) != ""
}
