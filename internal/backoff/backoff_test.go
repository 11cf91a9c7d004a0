package backoff

import (
	"testing"
	"time"
)

func TestTheWaitDoublesUpToItsLimit(t *testing.T) {
	d := Doubling{First: time.Second, Most: 10 * time.Second}
	for failures, want := range map[int]time.Duration{0: time.Second, 1: time.Second, 2: 2 * time.Second, 4: 8 * time.Second, 5: d.Most, 1 << 30: d.Most} {
		if got := d.Exactly(failures); got != want {
			t.Errorf("after %d failures: got %s, want %s", failures, got, want)
		}
		if got := d.After(failures); got < want || got > want+want/10 {
			t.Errorf("after %d failures, with jitter: got %s, want about %s", failures, got, want)
		}
	}
}
