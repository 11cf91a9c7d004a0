package scheduling

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

func cpus(amount string) corev1.ResourceList {
	return corev1.ResourceList{corev1.ResourceCPU: resource.MustParse(amount)}
}

func TestDemand(t *testing.T) {
	requesting := func(amount string) corev1.Container {
		return corev1.Container{Resources: corev1.ResourceRequirements{Requests: cpus(amount)}}
	}
	pod := func(containers ...corev1.Container) corev1.PodSpec { return corev1.PodSpec{Containers: containers} }
	old := DemandOf(new(pod(requesting("1"))))
	for name, c := range map[string]struct {
		spec                 corev1.PodSpec
		exceeds, withinQuota bool
	}{
		"as much as the node has":      {pod(requesting("1")), false, true},
		"containers add up":            {pod(requesting("600m"), requesting("600m")), true, false},
		"a limit stands for a request": {pod(corev1.Container{Resources: corev1.ResourceRequirements{Limits: cpus("2")}}), true, false},
		"a new limit needs quota":      {pod(corev1.Container{Resources: corev1.ResourceRequirements{Requests: cpus("1"), Limits: cpus("2")}}), false, false},
		"a large init container":       {corev1.PodSpec{InitContainers: []corev1.Container{requesting("2")}}, true, false},
		"another priority class":       {corev1.PodSpec{PriorityClassName: "high"}, false, false},
		"a resource that is not reported": {
			pod(corev1.Container{Resources: corev1.ResourceRequirements{Requests: corev1.ResourceList{"example.com/gpu": resource.MustParse("1")}}}), false, false,
		},
	} {
		demand := DemandOf(&c.spec)
		if got := demand.Exceeds(cpus("1")); (got != "") != c.exceeds {
			t.Errorf("%s: Exceeds gives %q", name, got)
		}
		if got := demand.WithinQuotaOf(old); got != c.withinQuota {
			t.Errorf("%s: WithinQuotaOf gives %t", name, got)
		}
	}
}
