package untaint

import (
	corev1 "k8s.io/api/core/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// ResourceMissing is the reason of a node that waits for an allocatable resource.
const ResourceMissing Reason = "ResourceMissing"

var resourceReasons = []advised{
	{ResourceMissing, "Read the log of the device plugin that offers this resource, check that it tolerates the gate, and check the resource's name under gate.rules."},
}

func resourcesOf(rule config.Rule) []corev1.ResourceName { return rule.Resources }

func checkResource(node *view.Node, name corev1.ResourceName) result {
	amount := node.Status.Allocatable[name]
	return fact("Resource "+string(name), "the node has some allocatable", ResourceMissing, when(amount.Sign() <= 0, "the node has none allocatable"))
}
