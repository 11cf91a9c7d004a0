package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	"k8s.io/klog/v2"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/backoff"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

const writeTimeout = time.Minute

// podWriter makes the writes of jobs.
type podWriter struct {
	client    kubernetes.Interface
	daemonSet *appsv1.DaemonSet
	holder    types.UID
	// cached returns the DaemonSet as the cache has it now, or nil.
	cached func() *appsv1.DaemonSet
}

// do returns only when the fate of each write is known, or ctx has ended.
func (w podWriter) do(ctx context.Context, job plan.Job) plan.Outcome {
	var outcome plan.Outcome
	var created *view.Pod
	for i, step := range job.Steps {
		var err error
		switch {
		case step.Revision != nil:
			created, err = w.place(ctx, job.Node, step, &outcome)
		case step.Op == plan.Verify:
			err = w.verify(ctx, step.Pod, &outcome)
		// There is no pod to hand over.
		case step.Pod == nil && outcome.Deferred:
		default:
			step.Pod = cmp.Or(step.Pod, created)
			handOver := i+1 < len(job.Steps) && job.Steps[i+1].Op == plan.HandOver
			err = w.change(ctx, job.Node, step, handOver, &outcome)
		}
		if err == nil {
			outcome.Steps++
			continue
		}
		outcome.Failed, outcome.Denied = outcome.Refusal == plan.NoSetback, unauthorized(err)
		if outcome.Failed && len(outcome.Changed) == 0 {
			outcome.Error = view.Line(fmt.Sprintf("cannot %s a pod: %v", step.Op, err))
		}
		logger := klog.FromContext(ctx)
		if len(outcome.Changed) > 0 || outcome.Denied || outcome.Refusal != plan.NoSetback || ctx.Err() != nil {
			logger.V(1).Info("A write did not go through", "node", job.Node, "step", step, "err", err)
		} else {
			logger.Error(err, "A write failed; will try again", "node", job.Node, "step", step)
		}
		break
	}
	return outcome
}

// quotaLag is the pauses in which the quota controller gets to free the share of a
// pod that is gone. They are short, as the built-in controller is after the same share.
var quotaLag = wait.Backoff{Duration: 5 * time.Millisecond, Factor: 1.15, Steps: 30}

// place creates a step's pod. It returns none after a dry run, or if the pod is deferred.
func (w podWriter) place(ctx context.Context, node string, step plan.Step, outcome *plan.Outcome) (*view.Pod, error) {
	created, err := w.create(ctx, node, step, outcome)
	// Among thousands of pods, a random name is now and then taken.
	if apierrors.IsAlreadyExists(err) {
		created, err = w.create(ctx, node, step, outcome)
	}
	for pauses := quotaLag; step.AwaitsQuota && outcome.Refusal == plan.NoRoom && pauses.Steps > 0 && backoff.Sleep(ctx, pauses.Step()); {
		outcome.Refusal, outcome.Message = plan.NoSetback, ""
		created, err = w.create(ctx, node, step, outcome)
	}
	if step.Deferrable && outcome.Refusal == plan.NoRoom {
		outcome.Refusal, outcome.Message, outcome.Deferred = plan.NoSetback, "", true
		return nil, nil
	}
	return created, err
}

func (w podWriter) create(ctx context.Context, node string, step plan.Step, outcome *plan.Outcome) (*view.Pod, error) {
	pod, err := w.build(node, step)
	if err != nil {
		return nil, err
	}
	var options metav1.CreateOptions
	if step.Op == plan.DryRun {
		options.DryRun = []string{metav1.DryRunAll}
	}
	bounded, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	stored, err := w.client.CoreV1().Pods(pod.Namespace).Create(bounded, pod, options)
	// The client repeats some requests by itself, so our own pod may be what already exists.
	if step.Op == plan.Create && (uncertain(err) || apierrors.IsAlreadyExists(err)) {
		if found := w.readBack(ctx, pod.Name); found != nil && view.OfPod(found).Node == node {
			stored, err = found, nil
		}
	}
	fullQuota := apierrors.IsForbidden(err) && strings.Contains(err.Error(), "exceeded quota")
	switch {
	case step.Op == plan.DryRun && err == nil:
		outcome.Tried = true
		return nil, nil
	case err == nil:
		outcome.Tried, outcome.Version = true, stored.ResourceVersion
		return view.OfPod(stored), nil
	case unauthorized(err):
	case fullQuota:
		outcome.Tried, outcome.Refusal, outcome.Message = true, plan.NoRoom, refusal(err, pod)
	case refuses(err) || apierrors.IsInternalError(err) && strings.Contains(err.Error(), "failed calling webhook"):
		outcome.Tried, outcome.Refusal, outcome.Message = true, plan.Refused, refusal(err, pod)
	}
	return nil, err
}

// refusal leaves out the random part of the pod's name, so that one cause is one message.
func refusal(err error, pod *corev1.Pod) string {
	return view.Line(strings.ReplaceAll(err.Error(), pod.Name, pod.GenerateName))
}

func (w podWriter) change(ctx context.Context, node string, step plan.Step, handOverNext bool, outcome *plan.Outcome) error {
	if step.Pause > 0 && !outcome.Deferred && !backoff.Sleep(ctx, step.Pause) {
		return ctx.Err()
	}
	bounded, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	if err := w.confirm(bounded, node, step.Op); err != nil {
		return err
	}
	pods, pod := w.client.CoreV1().Pods(w.daemonSet.Namespace), step.Pod
	deletes := step.Op == plan.Delete || step.Op == plan.Sweep
	var stored *corev1.Pod
	var err error
	if deletes {
		err = pods.Delete(bounded, pod.Name, deleteOptions(step, handOverNext))
	} else {
		stored, err = pods.Patch(bounded, pod.Name, types.StrategicMergePatchType, patch.JSON(w.podPatch(step)), patchOptions(step))
	}
	switch {
	case deletes && (err == nil || apierrors.IsNotFound(err)):
		outcome.Deleted = append(outcome.Deleted, pod)
		return nil
	case err == nil:
		outcome.Version = stored.ResourceVersion
	case apierrors.IsNotFound(err) || apierrors.IsConflict(err):
		outcome.Changed = append(outcome.Changed, pod)
	case uncertain(err):
		found := w.readBack(ctx, pod.Name)
		gone := found == nil || found.UID != pod.UID
		if !gone {
			outcome.Version = later(outcome.Version, found.ResourceVersion)
		}
		// A pod that was deleted stays until its kubelet has stopped it.
		if gone || deletes && found.DeletionTimestamp != nil {
			outcome.Deleted = append(outcome.Deleted, pod)
		}
	}
	return err
}

func (w podWriter) verify(ctx context.Context, pod *view.Pod, outcome *plan.Outcome) error {
	bounded, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	found, err := w.client.CoreV1().Pods(w.daemonSet.Namespace).Get(bounded, pod.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) || err == nil && found.ResourceVersion != pod.ResourceVersion {
		outcome.Changed = append(outcome.Changed, pod)
		return fmt.Errorf("pod %s has changed", pod.Name)
	}
	return err
}

// confirm reads afresh what a cache must not be trusted for.
func (w podWriter) confirm(ctx context.Context, node string, op plan.Op) error {
	switch op {
	case plan.Adopt:
		return checkAlive(ctx, w.client, w.daemonSet)
	// The garbage collector deletes a pod that is handed to a DaemonSet after that has orphaned its pods.
	// A request for each hand-over would cost too much, so one is made only if the cache gives cause.
	case plan.HandOver:
		if stillLives(w.daemonSet, w.cached()) {
			return nil
		}
		return checkAlive(ctx, w.client, w.daemonSet)
	case plan.Sweep:
		_, err := w.client.CoreV1().Nodes().Get(ctx, node, metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			return nil
		}
		return cmp.Or(err, errors.New("the node exists, and our cache has yet to see it"))
	default:
		return nil
	}
}

// checkAlive keeps a DaemonSet that is being deleted from taking back what it is orphaning.
func checkAlive(ctx context.Context, client kubernetes.Interface, ds *appsv1.DaemonSet) error {
	fresh, err := client.AppsV1().DaemonSets(ds.Namespace).Get(ctx, ds.Name, metav1.GetOptions{})
	if err == nil && !stillLives(ds, fresh) {
		return fmt.Errorf("DaemonSet %s/%s has been deleted", ds.Namespace, ds.Name)
	}
	return err
}

func stillLives(ds, now *appsv1.DaemonSet) bool {
	return now != nil && now.UID == ds.UID && now.DeletionTimestamp == nil
}

// uncertain reports whether a request that failed may yet have taken effect.
func uncertain(err error) bool {
	status, answered := errors.AsType[*apierrors.StatusError](err)
	return err != nil && (!answered || status.ErrStatus.Code >= 500 || status.ErrStatus.Code == 408)
}

// readBack returns a pod as it is now, or nil if there is none. It keeps trying,
// since the node's slot in the budget must stay taken until the answer is known.
func (w podWriter) readBack(ctx context.Context, name string) *corev1.Pod {
	for pauses := (backoff.Doubling{First: 50 * time.Millisecond, Most: 5 * time.Second}).Steps(); ; {
		bounded, cancel := context.WithTimeout(ctx, writeTimeout)
		pod, err := w.client.CoreV1().Pods(w.daemonSet.Namespace).Get(bounded, name, metav1.GetOptions{})
		cancel()
		if err == nil {
			return pod
		}
		if apierrors.IsNotFound(err) || !backoff.Sleep(ctx, pauses.Step()) {
			return nil
		}
	}
}

func later(a, b string) string {
	if order, err := resourceversion.CompareResourceVersion(a, b); err == nil && order > 0 {
		return a
	}
	return b
}
