package testcluster

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	listers "k8s.io/client-go/listers/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
	podutil "k8s.io/kubernetes/pkg/api/v1/pod"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
)

// Fate is what a simulated kubelet makes of a pod.
type Fate string

// The fates.
const (
	Ready      Fate = "Ready"
	NotReady   Fate = "NotReady"
	CrashLoops Fate = "CrashLoops"
	Rejected   Fate = "Rejected"
	Succeeded  Fate = "Succeeded"
	// Ignored pods are left as they are, as on a node that is down.
	Ignored Fate = "Ignored"
)

// Conduct is how a simulated kubelet treats a pod.
type Conduct struct {
	Fate Fate
	// Start and Stop are how long the pod takes to meet its fate, and to go once deleted.
	Start, Stop time.Duration
	// Clock is how far the kubelet's clock is ahead.
	Clock time.Duration
}

// Kubelets plays the kubelet of every node.
type Kubelets struct {
	cluster *Cluster
	client  kubernetes.Interface
	pods    listers.PodLister
	queue   workqueue.TypedRateLimitingInterface[cache.ObjectName]

	mu     sync.Mutex
	script func(*corev1.Pod, *Conduct)
	down   map[string]bool
	seen   map[types.UID]sighting
}

type sighting struct{ bound, deleted time.Time }

func newKubelets(c *Cluster) *Kubelets {
	pods := c.informers.Core().V1().Pods()
	k := &Kubelets{
		cluster: c, client: c.ClientAs("kubelet"), pods: pods.Lister(), down: map[string]bool{}, seen: map[types.UID]sighting{},
		queue: workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[cache.ObjectName](10*time.Millisecond, time.Second)),
	}
	onChange(c, pods.Informer(), func(before, after *corev1.Pod) {
		if after != nil {
			k.queue.Add(cache.MetaObjectToName(after))
			return
		}
		k.mu.Lock()
		defer k.mu.Unlock()
		delete(k.seen, before.UID)
	})
	for range 32 {
		c.running.Go(func() {
			for name, done := k.queue.Get(); !done; name, done = k.queue.Get() {
				if err := k.sync(name); err != nil && !apierrors.IsNotFound(err) {
					k.queue.AddRateLimited(name)
				}
				k.queue.Done(name)
			}
		})
	}
	context.AfterFunc(c.Context, k.queue.ShutDown)
	return k
}

// onChange reports each event, with nil for the side that has no object.
func onChange[T any](c *Cluster, informer cache.SharedInformer, changed func(before, after *T)) {
	typed := func(object any) *T {
		if tombstone, ok := object.(cache.DeletedFinalStateUnknown); ok {
			object = tombstone.Obj
		}
		t, _ := object.(*T)
		return t
	}
	c.Must(Err(informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    func(object any) { changed(nil, typed(object)) },
		UpdateFunc: func(before, after any) { changed(typed(before), typed(after)) },
		DeleteFunc: func(object any) { changed(typed(object), nil) },
	})))
}

// Script changes how pods are treated, those that run too. Unless it says
// otherwise a pod turns Ready, or crash-loops if its image has "broken" in its name.
func (k *Kubelets) Script(script func(*corev1.Pod, *Conduct)) {
	k.mu.Lock()
	k.script = script
	k.mu.Unlock()
	k.Resync()
}

// Resync looks at every pod again.
func (k *Kubelets) Resync() {
	pods, _ := k.pods.List(labels.Everything()) // a cache cannot fail
	for _, pod := range pods {
		k.queue.Add(cache.MetaObjectToName(pod))
	}
}

func (k *Kubelets) conduct(pod *corev1.Pod) (Conduct, sighting) {
	conduct := Conduct{Fate: Ready, Stop: 200 * time.Millisecond}
	if strings.Contains(Image(pod), "broken") {
		conduct.Fate = CrashLoops
	}
	k.mu.Lock()
	seen, script, down := k.seen[pod.UID], k.script, k.down[pod.Spec.NodeName]
	seen.bound = cmp.Or(seen.bound, time.Now())
	if pod.DeletionTimestamp != nil {
		seen.deleted = cmp.Or(seen.deleted, time.Now())
	}
	k.seen[pod.UID] = seen
	k.mu.Unlock()
	if script != nil {
		script(pod, &conduct)
	}
	if down {
		conduct.Fate = Ignored
	}
	return conduct, seen
}

func (k *Kubelets) sync(name cache.ObjectName) error {
	pod, err := k.pods.Pods(name.Namespace).Get(name.Name)
	if err != nil || pod.Spec.NodeName == "" {
		return err
	}
	conduct, seen := k.conduct(pod)
	due := func(t time.Time) bool {
		if wait := time.Until(t); wait > 0 {
			k.queue.AddAfter(name, wait)
			return false
		}
		return true
	}
	switch {
	case conduct.Fate == Ignored:
		return nil
	case pod.DeletionTimestamp != nil:
		if !due(seen.deleted.Add(conduct.Stop)) {
			return nil
		}
		return k.client.CoreV1().Pods(pod.Namespace).Delete(k.cluster.Context, pod.Name,
			metav1.DeleteOptions{GracePeriodSeconds: new(int64(0)), Preconditions: metav1.NewUIDPreconditions(string(pod.UID))})
	case podutil.IsPodTerminal(pod):
		return nil
	case IsPrePull(pod):
		if !due(seen.bound.Add(conduct.Start)) {
			return nil
		}
		return k.reportPulls(pod)
	case !podutil.IsPodReady(pod) && !due(seen.bound.Add(conduct.Start)):
		return k.report(pod, NotReady, conduct.Clock)
	default:
		return k.report(pod, conduct.Fate, conduct.Clock)
	}
}

func (k *Kubelets) report(pod *corev1.Pod, fate Fate, ahead time.Duration) error {
	now := metav1.NewTime(time.Now().Add(ahead))
	status := corev1.PodStatus{Phase: corev1.PodRunning, StartTime: cmp.Or(pod.Status.StartTime, &now), Conditions: slices.Clone(pod.Status.Conditions)}
	ready := corev1.PodCondition{Type: corev1.PodReady, Status: corev1.ConditionFalse}
	container := corev1.ContainerStatus{Name: pod.Spec.Containers[0].Name, Image: Image(pod), State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: *status.StartTime}}}
	switch fate {
	case Ready:
		ready.Status, container.Ready = corev1.ConditionTrue, true
	case CrashLoops:
		container.RestartCount = 2
		container.State = corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: "CrashLoopBackOff", Message: "back-off 20s restarting failed container"}}
	case Rejected:
		status.Phase, status.Reason, status.Message = corev1.PodFailed, "OutOfcpu", "Pod was rejected: Node didn't have enough resource: cpu"
	case Succeeded:
		status.Phase = corev1.PodSucceeded
	case NotReady, Ignored:
	}
	status.ContainerStatuses = []corev1.ContainerStatus{container}
	changed := podutil.UpdatePodCondition(&status, &ready)
	if _, was := podutil.GetPodCondition(&pod.Status, corev1.PodReady); was == nil || was.Status != ready.Status {
		i, _ := podutil.GetPodCondition(&status, corev1.PodReady)
		status.Conditions[i].LastTransitionTime = now
	}
	if was := pod.Status; !changed && was.Phase == status.Phase && len(was.ContainerStatuses) > 0 && (was.ContainerStatuses[0].State.Waiting != nil) == (fate == CrashLoops) {
		return nil
	}
	body := patch.Object{"metadata": patch.Object{"resourceVersion": pod.ResourceVersion}, "status": status}
	return Err(k.client.CoreV1().Pods(pod.Namespace).Patch(k.cluster.Context, pod.Name, types.MergePatchType, patch.JSON(body), metav1.PatchOptions{}, "status"))
}

// reportPulls says that each image is on the node, unless it has "missing" in its name.
func (k *Kubelets) reportPulls(pod *corev1.Pod) error {
	if len(pod.Status.ContainerStatuses) > 0 {
		return nil
	}
	var statuses []corev1.ContainerStatus
	for _, container := range pod.Spec.Containers {
		waiting := &corev1.ContainerStateWaiting{Reason: "CreateContainerConfigError", Message: "container has runAsNonRoot and image will run as root"}
		if strings.Contains(container.Image, "missing") {
			waiting = &corev1.ContainerStateWaiting{Reason: "ErrImagePull", Message: container.Image + ": not found"}
		}
		statuses = append(statuses, corev1.ContainerStatus{Name: container.Name, Image: container.Image, State: corev1.ContainerState{Waiting: waiting}})
	}
	body := patch.Object{"status": patch.Object{"containerStatuses": statuses}}
	return Err(k.client.CoreV1().Pods(pod.Namespace).Patch(k.cluster.Context, pod.Name, types.MergePatchType, patch.JSON(body), metav1.PatchOptions{}, "status"))
}

// Image is that of a pod's first container.
func Image(pod *corev1.Pod) string { return pod.Spec.Containers[0].Image }
