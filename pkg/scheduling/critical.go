package scheduling

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/kubernetes/pkg/apis/scheduling"
)

// criticalAnnotation marked a critical pod before priority classes did.
const criticalAnnotation = "scheduler.alpha.kubernetes.io/critical-pod"

// PriorityClass is the class that pods made from the template get.
func PriorityClass(template *corev1.PodTemplateSpec) string {
	if _, marked := template.Annotations[criticalAnnotation]; marked && template.Spec.PriorityClassName == "" {
		return scheduling.SystemNodeCritical
	}
	return template.Spec.PriorityClassName
}

// Critical reports whether the kubelet evicts other pods to make room for this one.
func Critical(template *corev1.PodTemplateSpec) bool {
	class := PriorityClass(template)
	return class == scheduling.SystemNodeCritical || class == scheduling.SystemClusterCritical
}

// BindsDirectly reports whether a pod that passes the essential checks can do
// without the scheduler. The kubelet makes room for a critical pod, but it frees
// no host port, binds no volume, allocates no device and waits for no gate.
func BindsDirectly(template *corev1.PodTemplateSpec) bool {
	spec := &template.Spec
	_, hostPort := HostPort(spec)
	claims := len(spec.ResourceClaims) > 0 || slices.ContainsFunc(spec.Volumes, func(v corev1.Volume) bool {
		return v.PersistentVolumeClaim != nil || v.Ephemeral != nil
	})
	return Critical(template) && !hostPort && !claims && len(spec.SchedulingGates) == 0
}

// HostPort returns a port of the node that the pod holds while it runs.
func HostPort(spec *corev1.PodSpec) (int32, bool) {
	sidecars := slices.DeleteFunc(slices.Clone(spec.InitContainers), func(c corev1.Container) bool { return c.RestartPolicy == nil })
	for _, container := range slices.Concat(spec.Containers, sidecars) {
		for _, port := range container.Ports {
			switch {
			case port.HostPort != 0:
				return port.HostPort, true
			case spec.HostNetwork:
				return port.ContainerPort, true
			}
		}
	}
	return 0, false
}
