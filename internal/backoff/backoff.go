// Package backoff says how long to wait before another try.
package backoff

import (
	"context"
	"math"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

// Doubling is a wait that doubles with each failure, from First up to Most.
type Doubling struct{ First, Most time.Duration }

// Steps returns the waits one by one. Each is up to a tenth longer, by chance,
// so that things that failed together are not all tried again together.
func (d Doubling) Steps() wait.Backoff {
	return wait.Backoff{Duration: min(d.First, d.Most), Cap: d.Most, Factor: 2, Steps: math.MaxInt32, Jitter: 0.1}
}

// After is the wait after so many failures in a row, with the chance of [Doubling.Steps].
func (d Doubling) After(failures int) time.Duration {
	return wait.Jitter(d.Exactly(failures), d.Steps().Jitter)
}

// Exactly is After with no chance, for code that must give the same answer each time.
func (d Doubling) Exactly(failures int) time.Duration {
	steps := d.Steps()
	for steps.Jitter = 0; failures > 1 && steps.Steps > 0; failures-- {
		steps.Step()
	}
	return steps.Duration
}

// Conflicts is the waits of a command whose write came to an object that had changed since it was read.
// A node or pod that is starting changes often, and so does the status of a large DaemonSet.
func Conflicts() wait.Backoff {
	return wait.Backoff{Steps: 10, Duration: 10 * time.Millisecond, Factor: 1.5, Jitter: 1}
}

// Sleep waits for a while. It reports false if ctx ends first.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
