package simulation

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	driver      = "csi.example.com"
	allocatable = 4000
)

// machine is how a node behaves.
type machine struct {
	pool, zone string
	arm        bool
	// podLimit nodes have no place for a pod beside those that run, and noRegistry nodes can pull no image.
	podLimit, noRegistry bool
	// pull is how long it takes to get an image that the node does not have.
	pull time.Duration
	// room is the CPU that workloads leave for the pods of each DaemonSet.
	room int64
	// A bad node starts no pod, and on a sick one those that run are not Ready either.
	bad, sick bool
	// stuck nodes never finish stopping a pod, as with a finalizer.
	stuck bool
	odd   bool
	// noGPU nodes lack the condition and the resource that a rule asks for.
	noGPU bool
	// Whatever its revision, a pod here crashes each time that it has run for crashesAfter, or is unready for good after wearsOut.
	crashesAfter, wearsOut time.Duration
	// noNetwork nodes are not Ready, though their kubelet runs.
	noNetwork bool
	// preempts is how long a pod that has no room waits for other pods to make it.
	preempts time.Duration
	// warmUp is how long a pod runs before it is Ready.
	warmUp      time.Duration
	start, stop time.Duration
	skew        time.Duration // of the kubelet's clock
}

func healthyMachine() machine {
	return machine{pool: "a", room: allocatable, start: 2 * time.Second, stop: time.Second}
}

func (m machine) labels() map[string]string {
	labels := map[string]string{"pool": m.pool}
	if m.zone != "" {
		labels["zone"] = m.zone
	}
	if m.arm {
		labels[corev1.LabelArchStable] = "arm64"
	}
	return labels
}

type node struct {
	*corev1.Node
	machine
	dead   bool
	images []string // that it has pulled
	// registered and everRegistered are about the CSI driver.
	registered, everRegistered bool
	gatedAt                    time.Time
	// changedAt is the last change of its taints or its readiness.
	changedAt time.Time
	// startedAt is when it last became Ready, or got its labels.
	startedAt time.Time
	histories map[*daemonSet]*readiness
	plugin    plugin

	bootID string
	// reportsAt is when the kubelet first looks at its pods after the last reboot.
	rebootedAt, reportsAt, downAt time.Time
	// passedSinceReboot is set once we have opened the node. Regated is set while it has a gate that we put back.
	passedSinceReboot, regated, openedByHand bool
}

func (n *node) readiness(set *daemonSet) *readiness {
	if n.histories[set] == nil {
		n.histories[set] = &readiness{since: n.CreationTimestamp.Time}
	}
	return n.histories[set]
}

func (w *world) node(name string) *node {
	return find(w.nodes, func(n *node) bool { return n.Name == name })
}

var (
	notReady    = corev1.Taint{Key: corev1.TaintNodeNotReady, Effect: corev1.TaintEffectNoSchedule}
	unreachable = corev1.Taint{Key: corev1.TaintNodeUnreachable, Effect: corev1.TaintEffectNoSchedule}
)

// join registers a node as a kubelet does: it is not Ready until [world.setDead] says so.
func (w *world) join(name string, m machine, taints ...corev1.Taint) *node {
	n := &node{machine: m, dead: true, gatedAt: time.Now(), histories: map[*daemonSet]*readiness{}, bootID: "first", Node: &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: m.labels()},
	}}
	n.plugin.history.since = time.Now()
	if slices.Contains(taints, uninitialized) {
		n.Labels = nil
	}
	w.nodes = append(w.nodes, n)
	w.note("world: %s joins with %v: %+v", name, taints, m)
	w.setTaints(n, append(slices.Clone(taints), notReady))
	return n
}

var (
	ownsTaints = metav1.NewFieldsV1(`{"f:spec":{"f:taints":{}}}`)
	ownsBootID = metav1.NewFieldsV1(`{"f:status":{"f:nodeInfo":{"f:bootID":{}}}}`)
)

// setTaints also publishes the node's status.
func (w *world) setTaints(n *node, taints []corev1.Taint) {
	next := *n.Node
	next.Spec.Taints = taints
	next.ManagedFields = []metav1.ManagedFieldsEntry{{Time: new(stamp(time.Now())), FieldsV1: ownsTaints}, {Time: new(stamp(n.rebootedAt)), FieldsV1: ownsBootID}}
	ready := corev1.NodeCondition{Type: corev1.NodeReady, Status: corev1.ConditionTrue, LastTransitionTime: stamp(time.Now().Add(n.skew))}
	switch {
	case slices.Contains(taints, unreachable):
		ready.Status = corev1.ConditionUnknown
	case n.dead || n.noNetwork:
		ready.Status = corev1.ConditionFalse
	}
	next.Status = corev1.NodeStatus{Conditions: []corev1.NodeCondition{ready}, Allocatable: milliCPU(allocatable), NodeInfo: corev1.NodeSystemInfo{BootID: n.bootID}}
	if w.needsGPU(n) && !n.noGPU {
		next.Status.Conditions = append(next.Status.Conditions, corev1.NodeCondition{Type: gpuHealthy, Status: corev1.ConditionTrue})
		next.Status.Allocatable[gpu] = next.Status.Allocatable[corev1.ResourceCPU]
	}
	n.Node, n.changedAt = w.api.nodes.put(&next), time.Now()
	w.nodeChanged(n)
}

// nodeChanged has everyone look at the node's pods again.
func (w *world) nodeChanged(n *node) {
	w.tendPlugin(n)
	for _, p := range w.pullers {
		if nodeOf(p.Pod) == n.Name {
			w.after(w.delay(), func() { w.tendPuller(p) })
		}
	}
	for _, set := range w.sets {
		w.builtinSees(set, n)
		for _, p := range set.pods[n.Name] {
			w.tendSoon(p)
		}
	}
}

func (n *node) has(key string) bool {
	return slices.ContainsFunc(n.Spec.Taints, func(t corev1.Taint) bool { return t.Key == key })
}

func (n *node) without(keys ...string) []corev1.Taint {
	return slices.DeleteFunc(slices.Clone(n.Spec.Taints), func(t corev1.Taint) bool { return slices.Contains(keys, t.Key) })
}

func (w *world) setTaint(n *node, taint corev1.Taint, present bool) {
	switch {
	case n.has(taint.Key) == present:
	case present:
		if w.gate.Is(taint) {
			n.gatedAt = time.Now()
		}
		w.setTaints(n, append(n.without(), taint))
	default:
		w.setTaints(n, n.without(taint.Key))
	}
}

// setDead does what the kubelet and the node lifecycle controller do.
func (w *world) setDead(n *node, dead bool) {
	if n.dead == dead || w.node(n.Name) != n {
		return
	}
	w.note("world: %s dead: %t", n.Name, dead)
	taints := n.without(notReady.Key, unreachable.Key)
	n.dead = dead
	if dead {
		taints = append(taints, unreachable)
	} else {
		n.startedAt = time.Now()
	}
	w.setTaints(n, taints)
	for _, set := range w.sets {
		for _, p := range set.pods[n.Name] {
			if dead && p.shown == running {
				w.report(p, n, unready)
			}
		}
	}
}

// leave deletes a node. Beside the built-in controller, the pod collector then deletes its pods.
func (w *world) leave(n *node) {
	w.note("world: %s leaves", n.Name)
	w.nodes = slices.DeleteFunc(w.nodes, func(other *node) bool { return other == n })
	w.api.nodes.remove(new(*n.Node))
	w.nodeLeftAt = time.Now()
	if csi := w.api.csiNodes.objects[n.Name]; csi != nil {
		w.api.csiNodes.remove(new(*csi))
	}
	for _, set := range w.sets {
		set.harmed.Delete(n.Name)
		for _, p := range set.pods[n.Name] {
			if w.builtin {
				w.after(20*time.Second, func() { w.removePod(p) })
			}
		}
	}
}

// updateDrivers lists the CSI driver while some pod that runs has registered it.
func (w *world) updateDrivers(n *node, set *daemonSet) {
	registered := slices.ContainsFunc(set.pods[n.Name], func(p *pod) bool { return p.ran && !p.terminal() && p.flaw() != noDriver })
	if set.name != "csi" || registered == n.registered {
		return
	}
	csi := storagev1.CSINode{ObjectMeta: metav1.ObjectMeta{Name: n.Name}}
	if stored := w.api.csiNodes.objects[n.Name]; stored != nil {
		csi.ObjectMeta = stored.ObjectMeta
	}
	n.registered = registered
	if registered {
		csi.Spec.Drivers = []storagev1.CSINodeDriver{{Name: driver}}
		n.everRegistered = true
	}
	w.api.csiNodes.put(&csi)
}

// failsPods reports whether no revision's pod works for long on the machine.
func (m machine) failsPods() bool { return m.bad || m.crashesAfter > 0 || m.wearsOut > 0 }
