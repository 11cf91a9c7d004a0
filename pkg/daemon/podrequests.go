package daemon

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	storagenames "k8s.io/apiserver/pkg/storage/names"
	"k8s.io/kubernetes/pkg/controller"
	daemonutil "k8s.io/kubernetes/pkg/controller/daemon/util"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/scheduling"
)

// handOverGrace is the least time that an old pod gets to stop. With none it would
// be gone before the new pod is handed over, and the built-in controller would fill the node.
const handOverGrace = 2

func (w podWriter) build(node string, step plan.Step) (*corev1.Pod, error) {
	owner := controlledBy(w.daemonSet)
	if step.Held || step.PrePull {
		owner = metav1.OwnerReference{APIVersion: "v1", Kind: "PodTemplate", Name: names.Holder(w.daemonSet.Name), UID: w.holder, Controller: new(true)}
	}
	template := &step.Revision.Template
	if step.PrePull {
		template = prePullTemplate(step)
	}
	pod, err := controller.GetPodFromTemplate(template, w.daemonSet, &owner)
	if err != nil {
		return nil, err
	}
	if step.PrePull {
		pod.GenerateName = prePullPrefix + pod.GenerateName
	}
	// With a name of our own making, a pod can be found again after a lost reply.
	pod.Namespace, pod.Name = w.daemonSet.Namespace, storagenames.SimpleNameGenerator.GenerateName(pod.GenerateName)
	pod.Labels = merged(pod.Labels, step.Labels)
	if step.Origin != nil {
		metav1.SetMetaDataAnnotation(&pod.ObjectMeta, names.Origin, string(patch.JSON(step.Origin)))
	}
	spec := &pod.Spec
	daemonutil.AddOrUpdateDaemonPodTolerations(spec)
	for _, toleration := range step.Tolerations {
		if !slices.Contains(spec.Tolerations, toleration) {
			spec.Tolerations = append(spec.Tolerations, toleration)
		}
	}
	spec.PriorityClassName = scheduling.PriorityClass(&step.Revision.Template)
	spec.Affinity = daemonutil.ReplaceDaemonSetPodNodeNameNodeAffinity(spec.Affinity, node)
	switch {
	case step.Bound:
		spec.NodeName = node
	case step.Waits:
		spec.NodeName = ""
		spec.SchedulingGates = append(spec.SchedulingGates, corev1.PodSchedulingGate{Name: names.SchedulingGate})
	}
	return pod, nil
}

func deleteOptions(step plan.Step, handOverNext bool) metav1.DeleteOptions {
	options := metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: &step.Pod.UID}}
	if step.Exact {
		options.Preconditions.ResourceVersion = &step.Pod.ResourceVersion
	}
	switch {
	case step.Op == plan.Sweep:
		options.GracePeriodSeconds = new(int64(0))
	case handOverNext && step.Pod.Grace < handOverGrace:
		options.GracePeriodSeconds = new(int64(handOverGrace))
	}
	return options
}

func patchOptions(step plan.Step) metav1.PatchOptions {
	if step.Rehearsal {
		return metav1.PatchOptions{DryRun: []string{metav1.DryRunAll}}
	}
	return metav1.PatchOptions{}
}

func (w podWriter) podPatch(step plan.Step) patch.Object {
	pod := step.Pod
	// A UID cannot be changed, so naming it makes the patch miss a namesake.
	metadata, spec := patch.Object{"uid": pod.UID}, patch.Object{}
	dropOwner := patch.Object{"$patch": "delete", "uid": pod.Controller.UID}
	switch step.Op {
	case plan.HandOver:
		metadata["ownerReferences"] = []any{dropOwner, controlledBy(w.daemonSet)}
	case plan.Adopt:
		metadata["ownerReferences"], metadata["resourceVersion"] = []metav1.OwnerReference{controlledBy(w.daemonSet)}, pod.ResourceVersion
	case plan.Disown:
		metadata["ownerReferences"], metadata["resourceVersion"] = []patch.Object{dropOwner}, pod.ResourceVersion
	case plan.Offer:
		metadata["ownerReferences"], metadata["annotations"] = []patch.Object{dropOwner}, map[string]string{names.Offered: "true"}
	case plan.Ungate:
		spec["schedulingGates"] = []patch.Object{{"$patch": "delete", "name": names.SchedulingGate}}
	default:
	}
	if step.Labels != nil {
		metadata["labels"] = step.Labels
	}
	// The list is replaced whole. If ours is out of date, validation refuses to lose an entry.
	if step.Tolerations != nil {
		spec["tolerations"] = slices.Concat(pod.Tolerations, step.Tolerations)
	}
	return patch.Object{"metadata": metadata, "spec": spec}
}
