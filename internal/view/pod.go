// Package view reduces API objects to what decisions depend on. The caches keep
// only these, which makes memory independent of the size of pods and nodes.
// A view is never changed once it is made.
package view

import (
	"cmp"
	"regexp"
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
	// Offered is set once we have left the pod for the built-in controller to adopt.
	Offered bool
	// Grace is the seconds that the pod gets to stop.
	Grace int64
	// Origin is nil unless we created the pod in place of another.
	Origin *Origin
	// PrePull is nil unless the pod is there only to pull images.
	PrePull *PrePull

	Phase corev1.PodPhase
	Ready bool
	// WasReady is set if the status shows that the pod is Ready or has been.
	WasReady bool
	// Changed and Started are by the kubelet's clock, which can be hours off. They
	// are when Ready took its value, and when the kubelet took the pod on.
	Changed, Started time.Time
	// Reported is the last write of the status by the apiserver's clock, or zero if that is not known.
	Reported time.Time
	// Heard is when we saw the kubelet's report change, by our clock, and SeenReady whether we ever saw the pod Ready.
	// Only a cache sets them.
	Heard     time.Time
	SeenReady bool
	Restarts  int32 // of all containers together
	Trouble   Trouble
	// Pull is set while an image cannot be pulled, if the status says why.
	Pull PullFailure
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

// PullFailure tells an image that the registry does not give from a registry that does not answer.
type PullFailure int

// The failures.
const (
	PullUnknown PullFailure = iota
	PullDenied
	PullUnreachable
)

// unreachable matches the errors of the network, and of a registry that is overloaded
// or down. Container runtimes pass them on as text only.
var unreachable = regexp.MustCompile(`(?i)dial tcp|i/o timeout|timed out|deadline exceeded|handshake timeout|Client\.Timeout|` +
	`connection (refused|reset)|no route to host|unreachable|unexpected EOF|: EOF|too ?many ?requests|QPS exceeded|` +
	`internal server error|bad gateway|service unavailable|gateway time-?out|RegistryUnavailable`)

func pullFailure(waiting *corev1.ContainerStateWaiting) PullFailure {
	switch {
	case waiting.Reason != "ErrImagePull" && waiting.Reason != "ImagePullBackOff" && waiting.Reason != "RegistryUnavailable":
		return PullUnknown
	case unreachable.MatchString(waiting.Reason + ": " + waiting.Message):
		return PullUnreachable
	// Older kubelets do not repeat the error during the back-off.
	case waiting.Reason == "ImagePullBackOff":
		return PullUnknown
	default:
		return PullDenied
	}
}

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

// Held reports whether the pod is one of the DaemonSet's that has yet to be handed over.
func (p *Pod) Held(daemonSet string) bool { return p.PrePull == nil && p.ofHolder(daemonSet) }

// PullsFor reports whether the pod is a pre-pull pod of the DaemonSet.
func (p *Pod) PullsFor(daemonSet string) bool { return p.PrePull != nil && p.ofHolder(daemonSet) }

func (p *Pod) ofHolder(daemonSet string) bool {
	return p.Controller.Kind == "PodTemplate" && p.Controller.Name == names.Holder(daemonSet)
}

// OfPod makes the view of a pod.
func OfPod(pod *corev1.Pod) *Pod {
	p := &Pod{
		ObjectMeta: meta(&pod.ObjectMeta),
		Bound:      pod.Spec.NodeName != "",
		Waits:      slices.Contains(pod.Spec.SchedulingGates, corev1.PodSchedulingGate{Name: names.SchedulingGate}),
		Grace:      ptr.Deref(pod.Spec.TerminationGracePeriodSeconds, 0),
		Offered:    pod.Annotations[names.Offered] != "",
		Origin:     parseOrigin(pod.Annotations[names.Origin]),
		Phase:      pod.Status.Phase,
	}
	for _, entry := range pod.ManagedFields {
		if entry.Subresource == "status" && entry.Time != nil {
			p.Reported = Latest(p.Reported, entry.Time.Time)
		}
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
	if pod.Labels[names.PrePull] != "" {
		p.PrePull = prePullOf(pod)
	}
	p.readConditions(&pod.Status)
	p.readContainers(slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses))
	if p.Terminal() {
		p.Trouble, p.Message = Ended, cmp.Or(account(pod.Status.Reason, pod.Status.Message), "phase "+string(p.Phase))
	}
	return p
}

// OfForeignPod makes the view of another team's pod, without what only placing and rolling need.
func OfForeignPod(pod *corev1.Pod) *Pod {
	p := OfPod(pod)
	p.Labels, p.Tolerations, p.Origin, p.Offered = nil, nil, nil, false
	return p
}

// Follow adds what only the previous view of the pod can tell, which may be nil. It must be called before the view is shared.
func (p *Pod) Follow(previous *Pod, now time.Time) *Pod {
	p.SeenReady = p.Ready
	if previous == nil || previous.UID != p.UID {
		return p
	}
	p.Heard, p.SeenReady = previous.Heard, p.Ready || previous.SeenReady
	if p.Ready != previous.Ready || p.Restarts != previous.Restarts || !p.Changed.Equal(previous.Changed) || !p.Reported.Equal(previous.Reported) {
		p.Heard = now
	}
	return p
}

func (p *Pod) readConditions(status *corev1.PodStatus) {
	for _, c := range status.Conditions {
		switch {
		case c.Type == corev1.PodReady:
			p.Ready, p.Changed = c.Status == corev1.ConditionTrue, c.LastTransitionTime.Time
			// The first status has both times within a second, and only Ready turning true and false again parts them.
			p.WasReady = p.Ready || !p.Started.IsZero() && p.Changed.After(EndOfSecond(p.Started))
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
		p.Restarts += s.RestartCount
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
			p.Pull = max(p.Pull, pullFailure(waiting))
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

// Sooner returns the earlier of two times, where zero means never.
func Sooner(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}
