package main

import (
	"fmt"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/workqueue"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	tc "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// race is work that both sides do.
type race struct {
	name string
	// target is how many times sooner we mean to finish; 0 if we do not mean to.
	target float64
	lifted bool
	edit   tc.Edit
	// rolls is set for a rollout of one DaemonSet, and unset for nodes that join and need two.
	rolls bool
}

func ordinary(*appsv1.DaemonSet) {}

func toleratesAll(ds *appsv1.DaemonSet) {
	ds.Spec.Template.Spec.Tolerations = []corev1.Toleration{{Operator: corev1.TolerationOpExists}}
}

var races = []race{
	{name: "join, critical pods", target: 6, edit: tc.Critical},
	{name: "join, ordinary pods", target: 2.5, edit: ordinary},
	{name: "surge rollout", target: 4, edit: tc.MaxSurge("10%"), rolls: true},
	{name: "rollout without surge", target: 1.5, edit: tc.MaxUnavailable("10%"), rolls: true},
	{name: "join, critical pods, limits lifted", target: 1.2, edit: tc.Critical, lifted: true},
	{name: "surge rollout, limits lifted", target: 0.8, edit: tc.MaxSurge("10%"), rolls: true, lifted: true},
	{name: "join, pods that tolerate every taint", edit: toleratesAll},
}

type result struct {
	race
	ours, baseline run
}

type run struct {
	took time.Duration
	// writes are by the controllers under test and the scheduler, a node, with their events and dry runs.
	writes float64
}

func (b *bench) run(r race, ours bool) (measured run) {
	title := r.name + map[bool]string{true: " (ours)", false: " (baseline)"}[ours]
	fmt.Println(title)
	b.cluster(func(c *tc.Cluster) {
		apply, controller := func(daemonSets ...*appsv1.DaemonSet) { applyPlainly(c, daemonSets) }, (*tc.Process)(nil)
		if ours {
			apply, controller = func(daemonSets ...*appsv1.DaemonSet) { c.Configure("", daemonSets...) }, b.start(c)
		}
		var work func()
		if r.rolls {
			register(c, tc.Names("node", *nodes))
			apply(tc.DaemonSet("agent", "agent:1", r.edit))
			b.await("setting up", rolled(c, "agent:1", *nodes))
			work = func() {
				apply(tc.DaemonSet("agent", "agent:2", r.edit))
				b.await("updated", rolled(c, "agent:2", *nodes))
			}
		} else {
			if apply(tc.DaemonSet("agent", "agent:1", r.edit), tc.DaemonSet("csi", "csi:1", r.edit)); !ours {
				untaintPlainly(c)
			}
			work = func() {
				register(c, tc.Names("node", *nodes), tc.Gated)
				b.await("open", opened(c, *nodes))
			}
		}
		before := settle(c)
		c.StockRates.Store(!r.lifted)
		b.profiled(title, controller, func() {
			began := time.Now()
			work()
			measured.took = time.Since(began)
		})
		// Events that were held back count too.
		c.StockRates.Store(false)
		measured.writes = float64(settle(c)-before) / float64(*nodes)
		// The baseline has made no promises.
		if !ours {
			if broken := c.Promises.Take(); len(broken) > 0 {
				fmt.Printf("  it broke ours %d times, with up to %d nodes doubled\n", len(broken), c.Promises.Tally("agent").MostDoubled)
			}
		}
	})
	fmt.Printf("  took %.1f s\n", measured.took.Seconds())
	return measured
}

// settle waits until nobody has written for a while, and returns the writes so far.
func settle(c *tc.Cluster) int {
	for last := -1; ; time.Sleep(1500 * time.Millisecond) {
		writes := 0
		for _, agent := range []string{names.Program, tc.BuiltinAgent, untainterAgent, "kube-scheduler"} {
			writes += len(c.Writes(agent))
		}
		if writes == last {
			return writes
		}
		last = writes
	}
}

func register(c *tc.Cluster, nodes []string, options ...tc.NodeOption) {
	workqueue.ParallelizeUntil(c.Context, 32, len(nodes), func(i int) { c.AddNode(nodes[i], options...) })
}

func rolled(c *tc.Cluster, image string, of int) func() (int, int) {
	return func() (int, int) {
		serving, all := c.Serving("agent", image)
		// The last old pod must be gone too.
		if serving == of && all > of {
			serving--
		}
		return serving, of
	}
}

func opened(c *tc.Cluster, of int) func() (int, int) {
	return func() (int, int) {
		gated, all := c.CountGated()
		return all - gated, of
	}
}

// applyPlainly is the baseline's kubectl apply, with the gate's toleration added by hand.
func applyPlainly(c *tc.Cluster, daemonSets []*appsv1.DaemonSet) {
	in, err := config.Parse(&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: tc.Namespace}, Data: tc.Files("", daemonSets...)})
	c.Must(err)
	c.Promises.Expect(in)
	for _, ds := range daemonSets {
		ds.Spec.Template.Spec.Tolerations = append(ds.Spec.Template.Spec.Tolerations, in.Gate.Toleration())
		c.Apply("kubectl", patch.JSON(ds))
	}
}
