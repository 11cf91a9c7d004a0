package main

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/procfs"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/workqueue"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	tc "github.com/dsreadinesscontroller/ds-readiness-controller/internal/testcluster"
)

// check is a figure that has no baseline.
type check struct {
	name, measured, target string
	met                    bool
}

// large is a fleet that grows.
type large struct {
	*bench
	c          *tc.Cluster
	controller *tc.Process
	size       int
}

func heavy(ds *appsv1.DaemonSet) {
	container := &ds.Spec.Template.Spec.Containers[0]
	for i := 0; ds.Spec.Template.Size() < 20_000; i++ {
		container.Env = append(container.Env, corev1.EnvVar{Name: fmt.Sprint("AGENT_SETTING_", i), Value: strings.Repeat("value ", 30)})
	}
}

// realistic gives a node the labels, conditions and images of one in a cloud.
func realistic(node *corev1.Node) {
	node.Annotations = map[string]string{}
	for i := range 25 {
		node.Labels[fmt.Sprint("cloud.example.com/label-", i)] = fmt.Sprint("value-", i)
		node.Annotations[fmt.Sprint("cloud.example.com/note-", i%8)] = strings.Repeat(node.Name, 6)
	}
	for _, kind := range []corev1.NodeConditionType{corev1.NodeMemoryPressure, corev1.NodeDiskPressure, corev1.NodePIDPressure} {
		node.Status.Conditions = append(node.Status.Conditions, corev1.NodeCondition{Type: kind, Status: corev1.ConditionFalse, Reason: "Sufficient", Message: "the kubelet has enough"})
	}
	for i := range 50 {
		name := fmt.Sprint("registry.example.com/team/image-", i)
		node.Status.Images = append(node.Status.Images, corev1.ContainerImage{SizeBytes: 1 << 28, Names: []string{name + ":v1.2.3", name + "@sha256:" + strings.Repeat("ab", 32)}})
	}
}

func (l *large) configure(tag string) {
	l.c.Configure("", tc.DaemonSet("agent", "agent:"+tag, tc.Critical, tc.MaxSurge("10%"), heavy), tc.DaemonSet("csi", "csi:1", tc.Critical))
}

func (b *bench) largeFleet(c *tc.Cluster) {
	fmt.Println("fleet")
	l := &large{bench: b, c: c, controller: b.start(c)}
	l.configure("1")
	l.growTo(*fleet / 10)
	small := l.cpuPerJoin()
	l.growTo(*fleet)
	big := l.cpuPerJoin()
	b.note(fmt.Sprintf("CPU for one joining node, at %d nodes against %d", *fleet, *fleet/10), "at most 1.5 times", big <= 1.5*small,
		"%.2f times (%.1f ms against %.1f ms)", big/small, big*1000, small*1000)
	l.heartbeats()

	alone := l.restart()
	l.addBystanders(4 * *fleet)
	crowded := l.restart()
	b.note(fmt.Sprintf("peak memory at start-up, with %d pods in other namespaces", 4**fleet), "not raised", crowded <= 1.1*alone, "%.0f MiB, against %.0f MiB without", crowded, alone)
	l.latency()
	peak := max(alone, l.peakMiB())
	b.note(fmt.Sprintf("peak memory at %d nodes, through start-up and a rollout", *fleet), "at most 150 MiB", peak <= 150, "%.0f MiB", peak)
}

func (b *bench) note(name, target string, met bool, format string, args ...any) {
	b.checks = append(b.checks, check{name: name, measured: fmt.Sprintf(format, args...), target: target, met: met})
	fmt.Printf("  %s: %s\n", name, b.checks[len(b.checks)-1].measured)
}

func (l *large) growTo(size int) {
	register(l.c, tc.Names("node", size)[min(l.size, size):], tc.Gated, realistic)
	l.size = max(l.size, size)
	l.await("open", opened(l.c, l.size))
	settle(l.c)
}

// trickle has ten nodes a second join.
func (l *large) trickle(count int) {
	var joining sync.WaitGroup
	tick := time.NewTicker(100 * time.Millisecond)
	defer tick.Stop()
	for range count {
		<-tick.C
		l.size++
		name := fmt.Sprint("node-", l.size)
		joining.Go(func() { l.c.AddNode(name, tc.Gated, realistic) })
	}
	joining.Wait()
	l.await("open", opened(l.c, l.size))
}

func (l *large) proc() procfs.Proc {
	proc, err := procfs.NewProc(l.controller.Pid)
	l.c.Must(err)
	return proc
}

func (l *large) cpuPerJoin() float64 {
	const joins = 300
	cpu := func() float64 {
		stat, err := l.proc().Stat()
		l.c.Must(err)
		return stat.CPUTime()
	}
	before := cpu()
	l.profiled(fmt.Sprint("joins at ", l.size), l.controller, func() { l.trickle(joins) })
	return (cpu() - before) / joins
}

func (l *large) peakMiB() float64 {
	status, err := l.proc().NewStatus()
	l.c.Must(err)
	return float64(status.VmHWM) / (1 << 20)
}

// restart returns the new process's peak memory once it has planned for the whole fleet.
func (l *large) restart() float64 {
	l.c.Must(l.controller.Stop())
	l.controller = l.start(l.c)
	l.await("known after a restart", func() (int, int) {
		updated, _ := l.controller.Metric("dsreadiness_rollout_nodes", "updated") // 0 until then
		return int(updated), 2 * l.size
	})
	return l.peakMiB()
}

func (l *large) heartbeats() {
	settle(l.c)
	before := len(l.c.Writes(names.Program))
	all := tc.Names("node", l.size)
	workqueue.ParallelizeUntil(l.c.Context, 8, len(all), func(i int) {
		beat := fmt.Appendf(nil, `{"status":{"conditions":[{"type":"Ready","lastHeartbeatTime":%q}]}}`, time.Now().UTC().Format(time.RFC3339))
		l.c.Must(tc.Err(l.c.Client.CoreV1().Nodes().PatchStatus(l.c.Context, all[i], beat)))
	})
	settle(l.c)
	writes := len(l.c.Writes(names.Program)) - before
	l.note("writes but the Lease, while every node sends a heartbeat", "none", writes == 0, "%d", writes)
}

func (l *large) addBystanders(count int) {
	l.c.AddNamespace("others")
	workqueue.ParallelizeUntil(l.c.Context, 16, count, func(i int) {
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("pod-", i)}, Spec: tc.DaemonSet("other", "other:1").Spec.Template.Spec}
		pod.Spec.SchedulerName = "none"
		l.c.Must(tc.Err(l.c.Client.CoreV1().Pods("others").Create(l.c.Context, pod, metav1.CreateOptions{})))
	})
}

// latency times openings from the watch event of a node's last Ready pod to that
// of its taint going, and bare patches from request to reply.
func (l *large) latency() {
	var mu sync.Mutex
	readyAt, openAt := map[string]time.Time{}, map[string]time.Time{}
	mark := func(times map[string]time.Time, key string) {
		mu.Lock()
		defer mu.Unlock()
		times[key] = cmp.Or(times[key], time.Now())
	}
	l.c.OnPod(func(pod *corev1.Pod) {
		if tc.Serves(pod) {
			mark(readyAt, pod.GenerateName+pod.Spec.NodeName)
		}
	})
	l.c.OnNode(func(node *corev1.Node) {
		if !tc.IsGated(node) {
			mark(openAt, node.Name)
		}
	})
	l.c.StockRates.Store(true)
	l.configure("2")
	l.await("rollout under way", func() (int, int) {
		serving, _ := l.c.Serving("agent", "agent:2")
		return min(serving, *fleet/50), *fleet / 50
	})

	first := l.size
	var bare, openings []time.Duration
	var patching sync.WaitGroup
	const joins = 300
	patching.Go(func() {
		tick := time.NewTicker(100 * time.Millisecond)
		defer tick.Stop()
		for i := range joins {
			<-tick.C
			patching.Go(func() {
				began := time.Now()
				l.c.Must(tc.Err(l.c.Client.CoreV1().Nodes().Patch(l.c.Context, fmt.Sprint("node-", 1+i%first), types.MergePatchType,
					fmt.Appendf(nil, `{"metadata":{"annotations":{"probe":"%d"}}}`, i), metav1.PatchOptions{})))
				mu.Lock()
				defer mu.Unlock()
				bare = append(bare, time.Since(began))
			})
		}
	})
	l.profiled("latency", l.controller, func() { l.trickle(joins) })
	patching.Wait()
	serving, _ := l.c.Serving("agent", "agent:2")
	l.c.StockRates.Store(false)
	l.await("updated", rolled(l.c, "agent:2", l.size))

	mu.Lock()
	defer mu.Unlock()
	for _, name := range tc.Names("node", l.size)[first:] {
		openings = append(openings, max(0, min(openAt[name].Sub(readyAt["agent-"+name]), openAt[name].Sub(readyAt["csi-"+name]))))
	}
	ratio := float64(p99(openings)) / float64(p99(bare))
	l.note("Ready to open, p99, while 10 nodes a second join and a rollout runs", "within 5 times a bare node patch", ratio <= 5 && serving < first,
		"%.1f times (%d ms against %d ms)", ratio, p99(openings).Milliseconds(), p99(bare).Milliseconds())
}

func p99(samples []time.Duration) time.Duration {
	slices.Sort(samples)
	return samples[int(math.Ceil(0.99*float64(len(samples))))-1]
}
