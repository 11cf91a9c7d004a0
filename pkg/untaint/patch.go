package untaint

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// Remove takes the gate off a node that has passed its checks, and notes the node's boot ID on it. Taints
// are replaced as one list, so the patch fails with a conflict unless the node is still as it was read.
func Remove(ctx context.Context, client kubernetes.Interface, gate config.Gate, node *corev1.Node) error {
	return remove(ctx, client, gate, node, view.MarksOf(node), CauseReady)
}

// Force takes the gate off by a person's wish: the node is not gated again until its required pods have been Ready.
// It notes no boot ID, and can be given a node that is open.
func Force(ctx context.Context, client kubernetes.Interface, gate config.Gate, node *corev1.Node) error {
	return remove(ctx, client, gate, node, view.MarksOf(node), CauseBypass)
}

func remove(ctx context.Context, client kubernetes.Interface, gate config.Gate, node *corev1.Node, had view.Marks, cause Cause) error {
	marks := view.Marks{BootID: had.BootID, Taint: had.Taint, Suspended: cause == CauseBypass}
	// A node that opens for any other cause has not passed in this boot, and perhaps in none.
	if cause == CauseReady {
		marks.BootID = node.Status.NodeInfo.BootID
	}
	if i := slices.IndexFunc(node.Spec.Taints, gate.Is); i >= 0 {
		marks.Taint = gate.Taint.Key + "=" + node.Spec.Taints[i].Value
	}
	return patchNode(ctx, client, node, slices.DeleteFunc(slices.Clone(node.Spec.Taints), gate.Is), marks)
}

func patchNode(ctx context.Context, client kubernetes.Interface, node *corev1.Node, taints []corev1.Taint, marks view.Marks) error {
	body := patch.Object{
		"metadata": patch.Object{"resourceVersion": node.ResourceVersion, "annotations": marks.Annotations()},
		"spec":     patch.Object{"taints": taints},
	}
	_, err := client.CoreV1().Nodes().Patch(ctx, node.Name, types.MergePatchType, patch.JSON(body), metav1.PatchOptions{})
	return err
}

// refused reports whether the apiserver has said no to a patch.
func refused(err error) bool {
	return apierrors.IsForbidden(err) || apierrors.IsInvalid(err) || apierrors.IsBadRequest(err)
}
