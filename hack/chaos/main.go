// Command chaos runs two replicas of the controller, under the race detector,
// through seeded faults while nodes join and rollouts run.
package main

import (
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"sync/atomic"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	tc "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster"
)

const (
	firstNodes = 40
	patience   = 4 * time.Minute
)

type chaos struct {
	*tc.Cluster
	*rand.Rand
	binary   tc.Binary
	proxy    *tc.Proxy
	replicas [2]*tc.Process
	release  int
	nodes    atomic.Int32
}

func main() {
	seed, rounds := flag.Uint64("seed", 1, "the seed of the faults' order and chance"), flag.Int("rounds", 1, "how often to go through every fault")
	flag.Parse()
	tc.Main(func(p *tc.Program) {
		fmt.Printf("Seed %d. The first build with the race detector takes several minutes.\n", *seed)
		if err := os.Setenv("CGO_ENABLED", "1"); err != nil {
			p.Fatal(err)
		}
		tc.StartEtcd(p)
		c := &chaos{binary: tc.Build(p, "-race"), Cluster: tc.Start(p, tc.Options{Builtin: true}), Rand: rand.New(rand.NewPCG(*seed, 0))}
		c.proxy = c.Proxy()
		c.Kubelets.Script(func(_ *corev1.Pod, conduct *tc.Conduct) {
			conduct.Start, conduct.Stop = time.Second, 500*time.Millisecond
		})
		for range firstNodes {
			c.Must(c.join())
		}
		c.roll()
		c.converge()
		before := c.level()
		for range *rounds {
			// The faults that replace the process come first, so that a leak from the others would still show.
			c.inflict(processFaults)
			c.inflict(requestFaults)
		}
		c.converge()
		c.checkLevel(before)
		c.checkQuiet()
		if c.Promises.Check(); !p.Failed() {
			fmt.Printf("Converged on release %d with %d nodes, and no promise was broken.\n", c.release, c.nodes.Load())
		}
	})
}

func (c *chaos) manifests() []*appsv1.DaemonSet {
	return []*appsv1.DaemonSet{
		tc.DaemonSet("agent", fmt.Sprint("agent:", c.release), tc.MaxSurge("3"), tc.Critical),
		tc.DaemonSet("csi", fmt.Sprint("csi:", c.release), tc.MaxUnavailable("3")),
	}
}

func (c *chaos) roll() {
	c.release++
	c.Configure("", c.manifests()...)
}

func (c *chaos) join() error {
	err := c.Register(fmt.Sprint("node-", c.nodes.Load()), tc.Gated)
	if err == nil {
		c.nodes.Add(1)
	}
	return err
}

func (c *chaos) rolledOut() error {
	gated, nodes := c.CountGated()
	problems := []error{tc.Want(gated == 0 && nodes == int(c.nodes.Load()), "%d of %d nodes are gated", gated, nodes)}
	for _, ds := range c.manifests() {
		serving, all := c.Serving(ds.Name, ds.Spec.Template.Spec.Containers[0].Image)
		problems = append(problems, tc.Want(serving == nodes && all == nodes, "%s: %d of %d pods serve release %d on %d nodes", ds.Name, serving, all, c.release, nodes))
	}
	return errors.Join(problems...)
}

// supervise starts replicas that have ended, as a kubelet would, and returns the one that leads.
func (c *chaos) supervise(except *tc.Process) (*tc.Process, error) {
	for i, replica := range c.replicas {
		if replica == nil || replica.Exited() {
			c.replicas[i] = c.Run(c.binary, c.proxy.Flag(), "--leader-elect=true", "--profiling", "-v=2")
		}
	}
	for _, replica := range c.replicas {
		if replica != except && tc.Err(replica.Metric("dsreadiness_rollout_phase")) == nil {
			return replica, nil
		}
	}
	return nil, errors.New("no replica leads")
}

func (c *chaos) leader(except *tc.Process) (leader *tc.Process) {
	tc.Within(c.T, patience, func() (err error) {
		leader, err = c.supervise(except)
		return err
	})
	return leader
}

// inflict brings each fault about in the middle of a rollout, while nodes join.
func (c *chaos) inflict(faults []fault) {
	for _, i := range c.Perm(len(faults)) {
		began := time.Now()
		c.leader(nil)
		// Start a rollout unless one has most of its way to go.
		if serving, _ := c.Serving("agent", fmt.Sprint("agent:", c.release)); serving > firstNodes/2 {
			c.roll()
		}
		joined := make(chan struct{})
		go func() {
			defer close(joined)
			for left := 5; left > 0 && c.Context.Err() == nil; time.Sleep(700 * time.Millisecond) {
				if c.join() == nil {
					left--
				}
			}
		}()
		time.Sleep(time.Second + time.Duration(c.Int64N(int64(2*time.Second))))
		faults[i].inflict(c)
		<-joined
		fmt.Printf("%-48s %s\n", faults[i].name, time.Since(began).Round(time.Second))
	}
}

func (c *chaos) converge() {
	tc.Within(c.T, patience, func() error { return errors.Join(tc.Err(c.supervise(nil)), c.rolledOut()) })
	output, err := c.Command(c.binary, "rollout", "status", "--timeout=1m").CombinedOutput()
	c.Must(tc.Want(err == nil, "%s", output))
}

type level struct{ goroutines, heap float64 }

func (c *chaos) level() (l level) {
	leader := c.leader(nil)
	c.Must(tc.Err(leader.Get("/debug/pprof/heap?gc=1")))
	var errs [2]error
	l.goroutines, errs[0] = leader.Metric("go_goroutines")
	l.heap, errs[1] = leader.Metric("go_memstats_heap_alloc_bytes")
	c.Must(errors.Join(errs[:]...))
	return l
}

func (c *chaos) checkLevel(before level) {
	const mib = 1 << 20
	var after level
	c.Eventually(func() error {
		// The fleet has grown, and with it the caches.
		after = c.level()
		return tc.Want(after.goroutines <= before.goroutines+5 && after.heap <= before.heap+8*mib, "the level was %+v, and is %+v", before, after)
	})
	fmt.Printf("Goroutines: %.0f before, %.0f after. Heap: %.1f MiB before, %.1f after.\n", before.goroutines, after.goroutines, before.heap/mib, after.heap/mib)
}

func (c *chaos) checkQuiet() {
	c.Eventually(func() error {
		before := len(c.Writes(names.Program))
		time.Sleep(5 * time.Second)
		more := c.Writes(names.Program)[before:]
		return tc.Want(len(more) == 0, "Quiet: the writes go on: %v", more)
	})
}
