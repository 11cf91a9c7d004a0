// Package view reduces API objects to what decisions depend on. The caches keep
// only these, which makes memory independent of the size of pods and nodes.
// A view is never changed once it is made.
package view

import (
	"cmp"
	"slices"
	"strings"
	"time"
	"unicode"
	"unique"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	daemonutil "k8s.io/kubernetes/pkg/controller/daemon/util"
	"k8s.io/utils/ptr"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
)

// Pod is what we know of a pod.
type Pod struct {
	metav1.TypeMeta
	metav1.ObjectMeta // name, namespace, UID, version, labels and timestamps

	Node        string // where it is bound, or pinned by affinity
	Bound       bool
	Controller  Controller
	Tolerations []corev1.Toleration
	// Waits is set while the pod has our scheduling gate.
	Waits bool
	// Grace is the seconds that the pod gets to stop.
	Grace int64

	Phase corev1.PodPhase
	Ready bool
	// Changed is when Ready took its value, and never before the pod's creation.
	Changed   time.Time
	Started   time.Time // when the kubelet took the pod on; zero before that
	Restarted time.Time // when a container last ended and was started again
	Trouble   Trouble
	// Message is the scheduler's or the kubelet's own account of the trouble.
	Message string
}

// Controller is a pod's controlling owner. It is zero for an orphan.
type Controller struct {
	Kind, Name string
	UID        types.UID
}

// Trouble is why a pod is not on its way to Ready.
type Trouble string

// The kinds of trouble.
const (
	NoTrouble     Trouble = ""
	Unschedulable Trouble = "Unschedulable"
	Ended         Trouble = "Ended"
	CrashLooping  Trouble = "CrashLooping"
	CannotStart   Trouble = "CannotStart"
)

// DeepCopyObject shares all that it can, since a view never changes.
func (p *Pod) DeepCopyObject() runtime.Object { return new(*p) }

// Terminating reports whether the pod has been deleted and is not yet gone.
func (p *Pod) Terminating() bool { return p.DeletionTimestamp != nil }

// Terminal reports whether the pod's containers have ended for good.
func (p *Pod) Terminal() bool { return p.Phase == corev1.PodFailed || p.Phase == corev1.PodSucceeded }

// Serving reports whether the pod is Ready and stays.
func (p *Pod) Serving() bool { return p.Ready && !p.Terminating() && !p.Terminal() }

// Predates reports whether the pod was made for an earlier machine of the node's name.
func (p *Pod) Predates(node *Node) bool { return p.CreationTimestamp.Before(&node.CreationTimestamp) }

// Held reports whether the pod's controller is the DaemonSet's holder.
func (p *Pod) Held(daemonSet string) bool {
	return p.Controller.Kind == "PodTemplate" && p.Controller.Name == names.Holder(daemonSet)
}

// OfPod makes the view of a pod.
func OfPod(pod *corev1.Pod) *Pod {
	p := &Pod{
		ObjectMeta: meta(&pod.ObjectMeta),
		Bound:      pod.Spec.NodeName != "",
		Waits:      slices.Contains(pod.Spec.SchedulingGates, corev1.PodSchedulingGate{Name: names.SchedulingGate}),
		Grace:      ptr.Deref(pod.Spec.TerminationGracePeriodSeconds, 0),
		Phase:      pod.Status.Phase,
		Changed:    pod.CreationTimestamp.Time,
	}
	// A pod that is neither bound nor pinned belongs to no node.
	p.Node, _ = daemonutil.GetTargetNodeName(pod)
	if owner := metav1.GetControllerOfNoCopy(pod); owner != nil {
		p.Controller = Controller{Kind: intern(owner.Kind), Name: intern(owner.Name), UID: intern(owner.UID)}
	}
	p.Tolerations = make([]corev1.Toleration, len(pod.Spec.Tolerations))
	for i, t := range pod.Spec.Tolerations {
		t.Key, t.Operator, t.Effect = intern(t.Key), intern(t.Operator), intern(t.Effect)
		p.Tolerations[i] = t
	}
	if pod.Status.StartTime != nil {
		p.Started = pod.Status.StartTime.Time
	}
	p.readConditions(&pod.Status)
	p.readContainers(slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses))
	if p.Terminal() {
		p.Trouble, p.Message = Ended, cmp.Or(account(pod.Status.Reason, pod.Status.Message), "phase "+string(p.Phase))
	}
	return p
}

func (p *Pod) readConditions(status *corev1.PodStatus) {
	for _, c := range status.Conditions {
		switch {
		case c.Type == corev1.PodReady:
			p.Ready, p.Changed = c.Status == corev1.ConditionTrue, Latest(p.Changed, c.LastTransitionTime.Time)
			if !p.Ready && p.Message == "" {
				p.Message = account("", c.Message)
			}
		// A nominated pod is being made room for.
		case c.Type == corev1.PodScheduled && c.Reason == corev1.PodReasonUnschedulable && !p.Bound && status.NominatedNodeName == "":
			p.Trouble, p.Message = Unschedulable, account("", c.Message)
		}
	}
}

func (p *Pod) readContainers(statuses []corev1.ContainerStatus) {
	for _, s := range statuses {
		if last := s.LastTerminationState.Terminated; last != nil {
			p.Restarted = Latest(p.Restarted, last.FinishedAt.Time)
		}
		waiting, ended := s.State.Waiting, s.State.Terminated
		switch {
		case p.Ready || p.Trouble == CrashLooping:
		case waiting != nil && waiting.Reason == "CrashLoopBackOff":
			p.Trouble, p.Message = CrashLooping, account(waiting.Reason, waiting.Message)
		// Between two back-offs the kubelet reports the crash itself.
		case ended != nil && ended.ExitCode != 0 && s.RestartCount > 0:
			p.Trouble, p.Message = CrashLooping, account(ended.Reason, "container "+s.Name+" keeps exiting")
		case waiting != nil && waiting.Reason != "" && waiting.Reason != "ContainerCreating" && waiting.Reason != "PodInitializing":
			p.Trouble, p.Message = CannotStart, account(waiting.Reason, waiting.Message)
		}
	}
}

// account joins a reason and its message into one short line.
func account(reason, message string) string {
	if reason != "" && message != "" {
		reason += ": "
	}
	return Line(reason + message)
}

// Line makes somebody else's message fit for an event, a condition or a terminal.
func Line(message string) string {
	const longest = 400
	message = strings.Join(strings.FieldsFunc(message, func(r rune) bool { return unicode.IsSpace(r) || unicode.IsControl(r) }), " ")
	if len(message) > longest {
		return strings.ToValidUTF8(message[:longest], "") + "…"
	}
	return message
}

func meta(m *metav1.ObjectMeta) metav1.ObjectMeta {
	labels := make(map[string]string, len(m.Labels))
	for key, value := range m.Labels {
		labels[intern(key)] = intern(value)
	}
	return metav1.ObjectMeta{
		Name: m.Name, Namespace: intern(m.Namespace), UID: m.UID, ResourceVersion: m.ResourceVersion,
		CreationTimestamp: m.CreationTimestamp, DeletionTimestamp: m.DeletionTimestamp, Labels: labels,
	}
}

// intern shares the text that thousands of objects repeat.
func intern[T ~string](text T) T { return unique.Make(text).Value() }

// Latest returns the latest of some times.
func Latest(first time.Time, more ...time.Time) time.Time {
	for _, t := range more {
		if t.After(first) {
			first = t
		}
	}
	return first
}
