package testcluster

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"
	podutil "k8s.io/kubernetes/pkg/api/v1/pod"
	daemonutil "k8s.io/kubernetes/pkg/controller/daemon/util"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// Promises checks Gate, Budget, Alone and Proven on every event, and Fair, Caught
// and Restored over all events together. It shares no logic with the controller.
// Events of different kinds are ordered by resource version, which one etcd hands
// out for all of them.
type Promises struct {
	cluster *Cluster

	mu       sync.Mutex
	input    *config.Input
	nodes    int
	fleets   map[string]*fleet // by DaemonSet name
	excused  sets.Set[string]
	faulty   sets.Set[string] // images
	openings []opening
	broken   []string
}

// fleet is the pods of one DaemonSet.
type fleet struct {
	pods map[string]map[types.UID]*corev1.Pod // by node
	// served is the version at which each node first had a Ready pod.
	served map[string]uint64
	// down nodes have had a Ready pod and have none; doubled ones have two pods.
	down, doubled sets.Set[string]
	// leftDown nodes were down when a rollout ended, and have not served since. They use no budget in the next.
	leftDown sets.Set[string]
	stored   map[string]uint64 // the version at which each image was first in the DaemonSet
	filled   []*corev1.Pod     // pods that came to a node with none
	tally    Tally
	verdicts verdicts
}

// Tally is what has happened to a DaemonSet's pods.
type Tally struct {
	Created, Deleted      int
	MostDown, MostDoubled int
	// Lost are the nodes that have ever been down.
	Lost sets.Set[string]
}

func version(object metav1.Object) uint64 {
	v, _ := strconv.ParseUint(object.GetResourceVersion(), 10, 64) // etcd's revision
	return v
}

func newPromises(c *Cluster) *Promises {
	p := &Promises{cluster: c, fleets: map[string]*fleet{}, excused: sets.New[string](), faulty: sets.New[string]()}
	onChange(c, c.informers.Core().V1().Pods().Informer(), p.podChanged)
	onChange(c, c.informers.Core().V1().Nodes().Informer(), p.nodeChanged)
	onChange(c, c.informers.Apps().V1().DaemonSets().Informer(), func(before, ds *appsv1.DaemonSet) {
		p.mu.Lock()
		defer p.mu.Unlock()
		if ds != nil {
			stored, image := p.fleet(ds.Name).stored, ds.Spec.Template.Spec.Containers[0].Image
			stored[image] = cmp.Or(stored[image], version(ds))
			input, _ := p.input.Find(config.Key{Namespace: ds.Namespace, Name: ds.Name})
			f := p.fleet(ds.Name)
			f.verdicts.daemonSetChanged(before, ds, input)
			if phase := condition(ds, "RolledOut").Reason; phase != condition(before, "RolledOut").Reason && (phase == "Complete" || phase == "RolledBack") {
				f.leftDown, f.down = f.leftDown.Union(f.down), sets.New[string]()
			}
		}
	})
	return p
}

func (p *Promises) fleet(name string) *fleet {
	if p.fleets[name] == nil {
		p.fleets[name] = &fleet{
			pods: map[string]map[types.UID]*corev1.Pod{}, served: map[string]uint64{}, stored: map[string]uint64{},
			down: sets.New[string](), doubled: sets.New[string](), leftDown: sets.New[string](), tally: Tally{Lost: sets.New[string]()},
			verdicts: verdicts{lives: map[string][]*life{}},
		}
	}
	return p.fleets[name]
}

// Expect sets the input by which events are judged.
func (p *Promises) Expect(in *config.Input) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.input = in
}

// Excuse leaves nodes out of every promise, since the test itself harms or opens them.
func (p *Promises) Excuse(nodes ...string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.excused.Insert(nodes...)
	for _, f := range p.fleets {
		f.down.Delete(nodes...)
		f.doubled.Delete(nodes...)
	}
}

// Faulty lets a release be rolled back for a fault of its image that no pod of the DaemonSet shows, such as a failing check.
func (p *Promises) Faulty(image string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.faulty.Insert(image)
}

// Tally returns what has happened to a DaemonSet's pods so far.
func (p *Promises) Tally(name string) Tally {
	p.mu.Lock()
	defer p.mu.Unlock()
	tally := p.fleet(name).tally
	tally.Lost = tally.Lost.Clone()
	return tally
}

func (p *Promises) breaks(format string, args ...any) {
	p.broken = append(p.broken, fmt.Sprintf(format, args...))
}

func (p *Promises) nodeChanged(before, after *corev1.Node) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case before == nil:
		p.nodes++
	case after == nil:
		p.nodes--
	case p.input != nil && p.input.Gate.Closes(before) && !p.input.Gate.Closes(after) && !p.excused.Has(after.Name):
		p.opened(before, after)
	}
}

// NodeOf returns the node that a pod is bound or pinned to.
func NodeOf(pod *corev1.Pod) string {
	node, _ := daemonutil.GetTargetNodeName(pod) // none, if it is neither
	return node
}

// IsPrePull reports whether a pod is there only to pull images.
func IsPrePull(pod *corev1.Pod) bool { return pod.Labels[names.PrePull] != "" }

// Serves reports whether a pod is Ready and not terminating.
func Serves(pod *corev1.Pod) bool { return podutil.IsPodReady(pod) && pod.DeletionTimestamp == nil }

func (p *Promises) podChanged(before, after *corev1.Pod) {
	p.mu.Lock()
	defer p.mu.Unlock()
	pod := cmp.Or(after, before)
	if IsPrePull(pod) {
		return
	}
	name, node := strings.TrimSuffix(pod.GenerateName, "-"), NodeOf(pod)
	f := p.fleet(name)
	if f.pods[node] == nil {
		f.pods[node] = map[types.UID]*corev1.Pod{}
	}
	here := f.pods[node]
	f.verdicts.podChanged(node, pod, after == nil)
	if before == nil {
		f.tally.Created++
		if len(here) == 0 && !p.excused.Has(node) {
			f.filled = append(f.filled, pod)
		}
	}
	if before != nil && before.DeletionTimestamp == nil && (after == nil || after.DeletionTimestamp != nil) {
		f.tally.Deleted++
	}
	here[pod.UID] = pod
	if after == nil {
		delete(here, pod.UID)
	}

	var serving, running, started int
	for _, pod := range here {
		bound := pod.Spec.NodeName != "" && !podutil.IsPodTerminal(pod)
		serving, started = serving+one(Serves(pod)), started+one(bound)
		running += one(bound && pod.DeletionTimestamp == nil)
	}
	if serving > 0 {
		f.served[node] = cmp.Or(f.served[node], version(pod))
		f.leftDown.Delete(node)
	}
	if !p.excused.Has(node) {
		mark(f.down, node, serving == 0 && f.served[node] != 0 && !f.leftDown.Has(node))
		mark(f.doubled, node, running > 1)
		p.checkBudget(name, f, node, started)
	}
}

func (p *Promises) checkBudget(name string, f *fleet, node string, started int) {
	if f.down.Has(node) {
		f.tally.Lost.Insert(node)
	}
	f.tally.MostDown, f.tally.MostDoubled = max(f.tally.MostDown, f.down.Len()), max(f.tally.MostDoubled, f.doubled.Len())
	if p.input == nil {
		return
	}
	ds, err := p.input.Resolve(name)
	if err != nil {
		return
	}
	surge, unavailable := 0, 1
	if r := ds.Manifest.Spec.UpdateStrategy.RollingUpdate; r != nil {
		surge, _ = intstr.GetScaledValueFromIntOrPercent(cmp.Or(r.MaxSurge, new(intstr.FromInt32(0))), p.nodes, true)
		unavailable, _ = intstr.GetScaledValueFromIntOrPercent(cmp.Or(r.MaxUnavailable, new(intstr.FromInt32(1))), p.nodes, true)
	}
	if surge > 0 && ds.Rollout.SurgeFallback == config.FallbackReplace {
		unavailable = 1
	}
	switch {
	case f.down.Has(node) && f.down.Len() > unavailable:
		p.breaks("Budget: %s is down on %v, and may be on %d", name, sets.List(f.down), unavailable)
	case surge == 0 && started > 1:
		p.breaks("Alone: %s has %d pods on %s", name, started, node)
	case f.doubled.Has(node) && f.doubled.Len() > surge:
		p.breaks("Budget: %s has two pods on %v, and may on %d", name, sets.List(f.doubled), surge)
	}
}

func one(holds bool) int {
	if holds {
		return 1
	}
	return 0
}

func mark(set sets.Set[string], node string, holds bool) {
	if set.Delete(node); holds {
		set.Insert(node)
	}
}

// Check fails the test if a promise has been broken. It runs by itself at the end.
func (p *Promises) Check() {
	if broken := p.Take(); len(broken) > 0 {
		p.cluster.T.Errorf("promises were broken %d times:\n%s", len(broken), strings.Join(broken[:min(len(broken), 10)], "\n"))
	}
}

// Take returns the breaks of promises so far, and forgets them.
func (p *Promises) Take() []string {
	// The event that justifies another may still be on its way.
	var unjustified []string
	_ = wait.PollUntilContextTimeout(p.cluster.Context, 50*time.Millisecond, 5*time.Second, true, func(context.Context) (bool, error) {
		unjustified = p.unjustified()
		return unjustified == nil, nil
	})
	p.mu.Lock()
	defer p.mu.Unlock()
	broken := slices.Compact(slices.Concat(p.broken, unjustified))
	p.broken, p.openings = nil, nil
	for _, f := range p.fleets {
		f.filled, f.verdicts.rollbacks, f.verdicts.completions = nil, nil, nil
	}
	return broken
}

func (p *Promises) unjustified() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	found := p.earlyOpenings()
	nodes := p.cluster.CachedNodes()
	for name, f := range p.fleets {
		if p.input != nil {
			found = slices.Concat(found, p.unfair(name, &f.verdicts), p.uncaught(name, &f.verdicts, nodes), p.unrestored(name, &f.verdicts, nodes))
		}
		for _, pod := range f.filled {
			if stored := f.stored[Image(pod)]; pod.GenerateName != "" && (stored == 0 || stored > version(pod)) {
				found = append(found, fmt.Sprintf("Proven: the empty node %s got %s, which had not been promoted", NodeOf(pod), Image(pod)))
			}
		}
	}
	return found
}
