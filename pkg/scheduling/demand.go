package scheduling

import (
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourcehelper "k8s.io/component-helpers/resource"
)

// Demand is the resources that one pod asks for.
type Demand struct {
	requests, limits corev1.ResourceList
	names            []corev1.ResourceName // of the requests, sorted
	priorityClass    string
}

// DemandOf works out the demand of a DaemonSet's pod spec.
func DemandOf(spec *corev1.PodSpec) Demand {
	pod := &corev1.Pod{Spec: *spec.DeepCopy()}
	// A limit stands for a missing request. The apiserver fills that in on pods, and not on templates.
	for _, containers := range [][]corev1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i := range containers {
			requests := corev1.ResourceList{}
			maps.Copy(requests, containers[i].Resources.Limits)
			maps.Copy(requests, containers[i].Resources.Requests)
			containers[i].Resources.Requests = requests
		}
	}
	var options resourcehelper.PodResourcesOptions
	d := Demand{requests: resourcehelper.PodRequests(pod, options), limits: resourcehelper.PodLimits(pod, options), priorityClass: spec.PriorityClassName}
	d.names = slices.Sorted(maps.Keys(d.requests))
	return d
}

// Exceeds says how the pod asks for more than a node has in all, or is empty if
// it does not. A resource that the node does not report is left to the scheduler.
func (d Demand) Exceeds(allocatable corev1.ResourceList) string {
	for _, name := range d.names {
		if has, reported := allocatable[name]; reported && has.Cmp(d.requests[name]) < 0 {
			return fmt.Sprintf("the pod requests %s of %s, and the node's allocatable amount is %s", new(d.requests[name]), name, &has)
		}
	}
	return ""
}

// WithinQuotaOf reports whether the pod fits into the share of a ResourceQuota that another pod frees.
func (d Demand) WithinQuotaOf(other Demand) bool {
	within := func(asked, freed corev1.ResourceList) bool {
		for name, amount := range asked {
			if amount.Cmp(freed[name]) > 0 {
				return false
			}
		}
		return true
	}
	// A quota can be limited to a priority class.
	return d.priorityClass == other.priorityClass && within(d.requests, other.requests) && within(d.limits, other.limits)
}

// Beyond is by how much the pod requests more CPU, memory and ephemeral storage than another.
func (d Demand) Beyond(other Demand) corev1.ResourceList {
	more := corev1.ResourceList{}
	for _, name := range []corev1.ResourceName{corev1.ResourceCPU, corev1.ResourceMemory, corev1.ResourceEphemeralStorage} {
		amount := d.requests[name].DeepCopy()
		if amount.Sub(other.requests[name]); amount.Sign() > 0 {
			more[name] = amount
		}
	}
	return more
}

// Limits reports whether the pod has a limit on a resource.
func (d Demand) Limits(name corev1.ResourceName) bool {
	_, limited := d.limits[name]
	return limited
}
