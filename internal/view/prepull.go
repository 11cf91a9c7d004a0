package view

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
)

// PrePull is what the status of a pre-pull pod says about its images.
type PrePull struct {
	// Done is set once every image is on the node.
	Done bool
	// Message is set while an image cannot be pulled, and Failure too if the status says why.
	Message string
	Failure PullFailure
}

var (
	// The kubelet gets to these only after it has the image. A pre-pull pod's containers are not meant to start.
	afterThePull = []string{"CreateContainerConfigError", "CreateContainerError", "RunContainerError", "CrashLoopBackOff"}
	neverPulled  = []string{"InvalidImageName", "ErrImageNeverPull"}
)

func prePullOf(pod *corev1.Pod) *PrePull {
	p, pulled := &PrePull{}, 0
	for _, s := range pod.Status.ContainerStatuses {
		waiting := s.State.Waiting
		switch {
		// A container that the kubelet has given up on is reported as terminated, and has no ID.
		case s.ContainerID != "" || waiting != nil && slices.Contains(afterThePull, waiting.Reason):
			pulled++
		case waiting == nil:
		case slices.Contains(neverPulled, waiting.Reason):
			p.fail(PullDenied, waiting)
		case pullFailure(waiting) != PullUnknown || waiting.Reason == "ImagePullBackOff":
			p.fail(pullFailure(waiting), waiting)
		}
	}
	p.Done = pulled == len(pod.Spec.Containers)
	return p
}

func (p *PrePull) fail(failure PullFailure, waiting *corev1.ContainerStateWaiting) {
	if failure >= p.Failure {
		p.Failure, p.Message = failure, account(waiting.Reason, waiting.Message)
	}
}
