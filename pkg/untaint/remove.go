package untaint

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// Remove takes the gate off a node. Taints are replaced as one list, so the
// patch fails with a conflict unless the node is still as it was read.
func Remove(ctx context.Context, client kubernetes.Interface, gate config.Gate, node *corev1.Node) error {
	body := patch.Object{
		"metadata": patch.Object{"resourceVersion": node.ResourceVersion},
		"spec":     patch.Object{"taints": slices.DeleteFunc(slices.Clone(node.Spec.Taints), gate.Is)},
	}
	_, err := client.CoreV1().Nodes().Patch(ctx, node.Name, types.MergePatchType, patch.JSON(body), metav1.PatchOptions{})
	return err
}
