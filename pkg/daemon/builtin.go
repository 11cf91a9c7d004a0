package daemon

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/klog/v2"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
)

// BuiltinMode says whether Kubernetes' own DaemonSet controller runs in the cluster.
type BuiltinMode string

// The values of --builtin-controller.
const (
	BuiltinAuto    BuiltinMode = "auto"
	BuiltinPresent BuiltinMode = "present"
	BuiltinAbsent  BuiltinMode = "absent"
)

// Set makes the mode a flag.
func (m *BuiltinMode) Set(value string) error {
	*m = BuiltinMode(value)
	if *m != BuiltinAuto && *m != BuiltinPresent && *m != BuiltinAbsent {
		return fmt.Errorf("write %s, %s or %s", BuiltinAuto, BuiltinPresent, BuiltinAbsent)
	}
	return nil
}

func (m *BuiltinMode) String() string { return string(*m) }

// Type names the flag's value in help.
func (*BuiltinMode) Type() string { return "auto|present|absent" }

// patience is how long the built-in controller gets to show itself.
const patience = 10 * time.Second

// detector finds out whether the built-in controller runs. Any doubt means that
// it does: two controllers that both fill nodes do more harm than a late start.
type detector struct {
	mode    BuiltinMode
	changed func()

	stored     chan struct{} // closed once a DaemonSet is stored
	storedOnce sync.Once
	witnessed  atomic.Bool
	leaseless  atomic.Bool
}

func newDetector(mode BuiltinMode, changed func()) *detector {
	return &detector{mode: mode, changed: changed, stored: make(chan struct{})}
}

func (d *detector) present() bool {
	if d.mode != BuiltinAuto {
		return d.mode == BuiltinPresent
	}
	return d.witnessed.Load() || !d.leaseless.Load()
}

// observe looks for another's hand in a stored DaemonSet and its revisions.
func (d *detector) observe(ds *appsv1.DaemonSet, revisions []*appsv1.ControllerRevision) {
	d.storedOnce.Do(func() { close(d.stored) })
	foreign := func(e metav1.ManagedFieldsEntry) bool { return e.Manager != names.Program }
	seen := slices.ContainsFunc(ds.ManagedFields, func(e metav1.ManagedFieldsEntry) bool { return e.Subresource == "status" && foreign(e) }) ||
		slices.ContainsFunc(revisions, func(r *appsv1.ControllerRevision) bool { return slices.ContainsFunc(r.ManagedFields, foreign) })
	if seen && !d.witnessed.Swap(true) {
		d.changed()
	}
}

func (d *detector) run(ctx context.Context, client kubernetes.Interface) {
	select {
	case <-ctx.Done():
		return
	case <-d.stored:
	}
	for d.mode == BuiltinAuto {
		select {
		case <-ctx.Done():
			return
		case <-time.After(patience):
		}
		if d.witnessed.Load() {
			return
		}
		_, err := client.CoordinationV1().Leases(metav1.NamespaceSystem).Get(ctx, "kube-controller-manager", metav1.GetOptions{})
		if leaseless := apierrors.IsNotFound(err); d.leaseless.Swap(leaseless) != leaseless {
			klog.FromContext(ctx).Info("Looked for the built-in DaemonSet controller", "present", d.present())
			d.changed()
		}
	}
}
