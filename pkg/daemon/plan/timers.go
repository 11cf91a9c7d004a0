package plan

import "time"

// timers compares times with now, and keeps the earliest one that is still to come.
type timers struct{ now, next time.Time }

// passed reports whether a time has come. If not, the plan is made again then.
func (t *timers) passed(at time.Time) bool {
	if t.now.Before(at) {
		t.wakeAt(at)
		return false
	}
	return true
}

// lasted reports whether something that began at since has gone on for so long.
// A zero since means that it is not going on.
func (t *timers) lasted(since time.Time, d time.Duration) bool {
	return !since.IsZero() && t.passed(since.Add(d))
}

func (t *timers) wakeAt(at time.Time) {
	if t.next.IsZero() || at.Before(t.next) {
		t.next = at
	}
}
