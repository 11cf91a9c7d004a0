package daemon

import (
	"context"
	"fmt"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
)

// ensureHolder keeps the PodTemplate that controls held pods. Failures is how many syncs have failed in a row.
func (d *daemonSetObject) ensureHolder(ctx context.Context, failures int) error {
	holder := d.cache.Holders.Latest(d.key.Namespace, names.Holder(d.key.Name), d.writtenHolder)
	if holder == nil || !metav1.IsControlledBy(holder, d.live) {
		d.holder = ""
		wanted, client := newHolder(d.live), d.Client.CoreV1().PodTemplates(d.key.Namespace)
		var err error
		if holder == nil {
			holder, err = client.Create(ctx, wanted, metav1.CreateOptions{})
		} else {
			wanted.ResourceVersion = holder.ResourceVersion
			holder, err = client.Update(ctx, wanted, metav1.UpdateOptions{})
		}
		if apierrors.IsAlreadyExists(err) && failures > 5 {
			return blocker{fmt.Errorf("PodTemplate %s is not ours, and we need its name to roll pods; delete or rename it", wanted.Name)}
		}
		if err != nil {
			return err
		}
		d.writtenHolder = holder
	}
	d.holder = holder.UID
	return nil
}

// newHolder is the object that controls held pods. No pod is made from its template.
func newHolder(ds *appsv1.DaemonSet) *corev1.PodTemplate {
	spec := &ds.Spec.Template.Spec
	first := spec.Containers[0]
	return &corev1.PodTemplate{
		ObjectMeta: metav1.ObjectMeta{
			Name: names.Holder(ds.Name), Labels: map[string]string{names.Managed: "true"},
			OwnerReferences: []metav1.OwnerReference{controlledBy(ds)},
		},
		Template: corev1.PodTemplateSpec{Spec: corev1.PodSpec{
			// Admission judges it as it does the pods, and some security settings are valid only with these two.
			SecurityContext: spec.SecurityContext, HostNetwork: spec.HostNetwork, HostUsers: spec.HostUsers,
			Containers: []corev1.Container{{Name: first.Name, Image: first.Image, SecurityContext: first.SecurityContext}},
		}},
	}
}

func controlledBy(ds *appsv1.DaemonSet) metav1.OwnerReference {
	return *metav1.NewControllerRef(ds, appsv1.SchemeGroupVersion.WithKind("DaemonSet"))
}
