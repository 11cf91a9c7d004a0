package daemon

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/scheduling"
)

// noProgram is each pre-pull container's command. No image has it, so nothing of the image
// runs, and the image needs no shell. The kubelet finds that out only after it has pulled it.
const noProgram = "/dsreadiness-only-pulls-this-image"

// prePullPrefix comes before the DaemonSet's name, as a long name is cut short at its end.
const prePullPrefix = "pull-"

// leastLimits leave room for the pod's sandbox.
var leastLimits = corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("100m"), corev1.ResourceMemory: resource.MustParse("64Mi")}

// prePullTemplate is for a pod that pulls a revision's images. It takes from the
// revision only what decides whether they can be pulled, and whether it gets a place.
func prePullTemplate(step plan.Step) *corev1.PodTemplateSpec {
	own := &step.Revision.Template.Spec
	template := &corev1.PodTemplateSpec{
		ObjectMeta: metav1.ObjectMeta{
			Labels:      map[string]string{names.PrePull: string(step.Revision.ID)},
			Annotations: map[string]string{"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"},
		},
		Spec: corev1.PodSpec{
			ServiceAccountName: own.ServiceAccountName, ImagePullSecrets: own.ImagePullSecrets,
			Tolerations: own.Tolerations, SchedulerName: own.SchedulerName, PreemptionPolicy: own.PreemptionPolicy, OS: own.OS,
			RestartPolicy: corev1.RestartPolicyNever, TerminationGracePeriodSeconds: new(int64(1)),
			AutomountServiceAccountToken: new(false), EnableServiceLinks: new(false),
		},
	}
	demand, requests := scheduling.DemandOf(own), step.Requests
	for i, image := range step.Revision.Pulls() {
		template.Spec.Containers = append(template.Spec.Containers, corev1.Container{
			Name: fmt.Sprintf("image-%d", i+1), Image: image.Name, ImagePullPolicy: image.Policy, Command: []string{noProgram},
			Resources: prePullResources(requests, demand), SecurityContext: unprivileged(own.OS),
		})
		requests = nil
	}
	return template
}

// prePullResources spells out a request of zero, or a LimitRange would fill in its default.
// It has limits where the revision has them, as a quota may insist on that.
func prePullResources(requests corev1.ResourceList, demand scheduling.Demand) corev1.ResourceRequirements {
	resources := corev1.ResourceRequirements{Requests: corev1.ResourceList{}, Limits: corev1.ResourceList{}}
	for name, amount := range requests {
		resources.Requests[name] = amount
	}
	for name, limit := range leastLimits {
		resources.Requests[name] = requests[name]
		if limit.Cmp(requests[name]) < 0 {
			limit = requests[name]
		}
		if demand.Limits(name) {
			resources.Limits[name] = limit
		}
	}
	return resources
}

// unprivileged meets the restricted Pod Security Standard. It names no user, which OpenShift
// would refuse. The kubelet then rejects an image that runs as root, but only after the pull.
func unprivileged(os *corev1.PodOS) *corev1.SecurityContext {
	if os != nil && os.Name == corev1.Windows {
		return &corev1.SecurityContext{RunAsNonRoot: new(true)}
	}
	return &corev1.SecurityContext{
		RunAsNonRoot: new(true), AllowPrivilegeEscalation: new(false), ReadOnlyRootFilesystem: new(true),
		Capabilities:   &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
		SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
	}
}
