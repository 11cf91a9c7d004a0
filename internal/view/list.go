package view

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/pager"
)

// ListPods reads pods from the apiserver, a page at a time.
func ListPods(ctx context.Context, client kubernetes.Interface, namespace string, options metav1.ListOptions) ([]*Pod, error) {
	return list(ctx, client.CoreV1().Pods(namespace).List, options, OfPod)
}

// ListNodes reads nodes from the apiserver, a page at a time.
func ListNodes(ctx context.Context, client kubernetes.Interface, options metav1.ListOptions) ([]*Node, error) {
	return list(ctx, client.CoreV1().Nodes().List, options, func(node *corev1.Node) *Node { return OfNode(node, nil, time.Now()) })
}

// ListCSINodes reads CSINodes from the apiserver, a page at a time.
func ListCSINodes(ctx context.Context, client kubernetes.Interface, options metav1.ListOptions) ([]*CSINode, error) {
	return list(ctx, client.StorageV1().CSINodes().List, options, OfCSINode)
}

func list[List, Item, View runtime.Object](
	ctx context.Context, page func(context.Context, metav1.ListOptions) (List, error), options metav1.ListOptions, reduce func(Item) View,
) ([]View, error) {
	var views []View
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return page(ctx, options)
	})
	err := pages.EachListItemWithAlloc(ctx, options, func(object runtime.Object) error {
		if item, ok := object.(Item); ok {
			views = append(views, reduce(item))
		}
		return nil
	})
	return views, err
}

// Plain returns the API objects that the views of nodes hold.
func Plain(nodes []*Node) []*corev1.Node {
	plain := make([]*corev1.Node, len(nodes))
	for i, node := range nodes {
		plain[i] = &node.Node
	}
	return plain
}
