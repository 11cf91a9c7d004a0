//go:debug randseednop=0

package simulation

import (
	"flag"
	"fmt"
	"math/rand"
	"os"
	"runtime"
	"runtime/debug"
	"testing"
	"testing/synctest"

	"github.com/go-logr/logr"
	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/state"
)

var (
	seeds     = flag.Uint64("seeds", 2000, "how many seeds to simulate")
	firstSeed = flag.Uint64("seed", 0, "the first seed")
	stride    = flag.Uint64("stride", 1, "the step from one seed to the next; with 5, all are of one kind")
)

func TestMain(m *testing.M) {
	// Only one goroutine at a time has anything to do, and waking another core costs more than that.
	runtime.GOMAXPROCS(1)
	debug.SetGCPercent(600)
	klog.SetLogger(logr.Discard())
	// The state's compressors are made on first use, and what is made inside a bubble cannot leave it.
	var cm corev1.ConfigMap
	if err := new(state.State).Encode(&cm); err != nil {
		panic(err)
	}
	if _, err := state.Decode(&cm); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

// inBubble runs a world until play returns.
func inBubble(t *testing.T, seed uint64, play func(*world)) (w *world) {
	synctest.Test(t, func(*testing.T) {
		// The controller's back-offs take their jitter from this source.
		rand.Seed(int64(seed)) //nolint:staticcheck // no other call seeds the source that they use
		w = newWorld(seed)
		defer w.stopController()
		play(w)
	})
	return w
}

// playOf gives every fifth seed to the gate, and every fifth to staged rollouts.
func playOf(seed uint64) func(*world) {
	if seed%5 == 4 {
		return playGateSeed
	}
	return func(w *world) { playSeed(w, seed%5 == 2) }
}

func TestSeeds(t *testing.T) {
	failures := 0
	for seed := *firstSeed; seed < *firstSeed+*seeds**stride; seed += *stride {
		if w := inBubble(t, seed, playOf(seed)); w.broken != "" {
			trace := fmt.Sprintf("; -seed=%d -seeds=1 prints its trace", seed)
			failures++
			if *seeds == 1 {
				trace = ". Its trace:\n" + w.traceText()
			}
			t.Errorf("seed %d: %s%s", seed, w.readable(w.broken), trace)
		}
	}
	t.Logf("%d of %d seeds passed", *seeds-uint64(failures), *seeds)
}

func TestASeedAlwaysGivesTheSameRun(t *testing.T) {
	for seed := range uint64(20) {
		first, second := inBubble(t, seed, playOf(seed)), inBubble(t, seed, playOf(seed))
		if diff := cmp.Diff(first.traceText(), second.traceText()); diff != "" {
			t.Errorf("seed %d gave two traces, which part here:\n%.4000s", seed, diff)
		}
	}
}
