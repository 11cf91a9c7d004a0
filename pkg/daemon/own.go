package daemon

import (
	"context"
	"errors"
	"fmt"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/state"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// owning is what a worker keeps about the DaemonSet object and what it owns.
type owning struct {
	// Our own last writes, which stand in for the caches until those show them.
	written        *appsv1.DaemonSet
	writtenHolder  *corev1.PodTemplate
	historyVersion string

	reader    Reader
	holder    types.UID
	withdrawn time.Time
	deniedAt  time.Time // when a pod write last lacked a permission
	answered  string    // the request annotation that a whole plan has seen
	// The manifest that source was last computed for.
	manifest *appsv1.DaemonSet
	source   string
}

// syncSet brings the record and the DaemonSet object in line with the input.
// It reports whether the DaemonSet has left our hands for good.
func (w *worker) syncSet(ctx context.Context) (gone bool) {
	w.setDue = time.Time{}
	current := w.options.State.Get()
	entry, wanted := current.Input().Find(w.key)
	var err error
	switch {
	case !wanted && current.Accepted != nil:
		w.basis = nil
		if err = w.letGo(ctx); err == nil {
			return true
		}
	case !w.cache.Synced():
		w.basis = nil
		denial := w.cache.Denial()
		if denial == nil {
			return false
		}
		err = missing(denial)
	case wanted:
		err = w.own(ctx, current.Accepted, entry)
		w.rebase(current.Accepted, entry)
		if err == nil && time.Since(w.deniedAt) < denialLasts {
			err = missing(fmt.Errorf("no permission to write pods in namespace %s", w.key.Namespace))
		}
	}
	if ctx.Err() == nil {
		w.noteOutcome(ctx, err)
	}
	return false
}

// blocker is an error that only a person can mend.
type blocker struct{ error }

func missing(permission error) error {
	return blocker{fmt.Errorf("%w; add the namespace to the chart's `namespaces`, or grant its Role there", permission)}
}

// denialLasts is longer than the back-off of a write that was denied.
const denialLasts = 20 * time.Second

func (w *worker) noteOutcome(ctx context.Context, err error) {
	_, blocked := errors.AsType[blocker](err)
	blocked = blocked || refuses(err) || apierrors.IsNotFound(err) && w.live == nil
	message := ""
	switch {
	case blocked:
		message = view.Line(err.Error())
	case apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err):
		klog.FromContext(ctx).V(2).Info("The DaemonSet has changed meanwhile", "err", err)
	case err != nil:
		klog.FromContext(ctx).Error(err, "Cannot sync the DaemonSet; will try again")
	}
	if (err == nil || blocked) && w.options.State.Get().Blocked[w.key] != message {
		err = errors.Join(err, w.block(ctx, message))
	}
	w.metrics.setBlocked(w.key, w.options.State.Get().Blocked[w.key] != "")
	if err == nil {
		w.setErrors = 0
		return
	}
	w.setDue = time.Now().Add(min(50*time.Millisecond<<w.setErrors, 5*time.Second))
	// Conflicts come with every status write of the built-in controller, and pass as quickly.
	if !apierrors.IsConflict(err) {
		w.setErrors = min(w.setErrors+1, 10)
	}
}

func (w *worker) block(ctx context.Context, message string) error {
	err := w.options.State.Update(ctx, func(s *state.State) {
		if s.Blocked[w.key] = message; message == "" {
			delete(s.Blocked, w.key)
		}
	})
	if err == nil && message != "" {
		klog.FromContext(ctx).Error(errors.New(message), "Cannot manage the DaemonSet")
		w.options.Events.Eventf(w.configMapRef(), corev1.EventTypeWarning, "DaemonSetBlocked", "Cannot manage DaemonSet %s: %s", w.key, message)
	}
	return err
}

func (w *worker) own(ctx context.Context, accepted *state.Accepted, entry config.DaemonSet) error {
	w.live = w.cache.DaemonSets.Latest(w.key.Namespace, w.key.Name, w.written)
	record, recorded := w.record()
	switch {
	case w.live != nil && w.live.Annotations[names.Released] == string(accepted.UID):
		if !recorded {
			record = Adoption(w.live, time.Now())
		}
		if record.Released == accepted.UID {
			return nil
		}
		// The command waits for this record before it touches the pods.
		w.jobs.Wait()
		w.metrics.forget(w.key)
		record.Released = accepted.UID
		return w.save(ctx, record)
	case w.live == nil && record.Released == accepted.UID, w.live != nil && w.live.DeletionTimestamp != nil:
		return nil
	case !recorded || record.Released != "":
		if err := w.adopt(ctx, entry); err != nil {
			return err
		}
	}
	if err := w.honourRestart(ctx); err != nil {
		return err
	}
	if err := w.store(ctx, accepted.Gate, entry); err != nil {
		return errors.Join(err, w.outgrow(ctx, entry, err))
	}
	w.builtin.observe(w.live, ownedRevisions(w.live, w.cache.Revisions.List()))
	err := errors.Join(w.resolve(ctx, entry), w.ensureHolder(ctx))
	if err == nil && !w.builtin.present() {
		err = w.keepHistory(ctx)
	}
	return err
}

// outgrow lets a new manifest mend a proven template that the apiserver no longer takes.
func (w *worker) outgrow(ctx context.Context, entry config.DaemonSet, storing error) error {
	switch record, _ := w.record(); {
	case !refuses(storing) || record.Source == Source(entry.Manifest):
		return nil
	case w.live == nil:
		return w.adopt(ctx, entry)
	default:
		return w.resolve(ctx, entry)
	}
}

func (w *worker) record() (plan.Record, bool) {
	record, found := w.options.State.Get().Records[w.key]
	return record, found
}

// save stores the record, and announces what has been added to its history.
func (w *worker) save(ctx context.Context, record plan.Record) error {
	before, _ := w.record()
	if err := w.options.State.Update(ctx, func(s *state.State) { s.Records[w.key] = record }); err != nil {
		return err
	}
	if n := len(record.History); n > 0 && (len(before.History) == 0 || !record.History[n-1].Time.Equal(before.History[len(before.History)-1].Time)) {
		w.announce(ctx, record.History[n-1])
	}
	return nil
}

// adopt starts the record. What runs is proven, so that no pod restarts.
func (w *worker) adopt(ctx context.Context, entry config.DaemonSet) error {
	if w.live != nil {
		if err := checkOwnable(w.live, entry.Manifest, w.options.ConfigMap); err != nil {
			return blocker{err}
		}
		return w.save(ctx, Adoption(w.live, time.Now()))
	}
	revision, err := Render(ctx, w.options.Client, entry.Manifest, nil)
	if err != nil {
		return err
	}
	record := plan.NewRecord(revision, time.Now())
	record.Source = Source(entry.Manifest)
	return w.save(ctx, record)
}

// resolve makes the manifest's template the desired revision, if it has changed.
func (w *worker) resolve(ctx context.Context, entry config.DaemonSet) error {
	if w.manifest != entry.Manifest {
		w.manifest, w.source = entry.Manifest, Source(entry.Manifest)
	}
	record, _ := w.record()
	if record.Source == w.source {
		return nil
	}
	revision, err := Render(ctx, w.options.Client, entry.Manifest, w.live)
	if err != nil {
		return err
	}
	record = Propose(record, revision, time.Now())
	record.Source = w.source
	return w.save(ctx, record)
}

// honourRestart takes `kubectl rollout restart` into the record, before store would revert it.
func (w *worker) honourRestart(ctx context.Context) error {
	record, _ := w.record()
	if w.live == nil || w.live.Annotations[names.StoredRevision] != string(record.Proven.ID) ||
		!restartedAt(&w.live.Spec.Template).After(restartedAt(&record.Proven.Template)) {
		return nil
	}
	return w.save(ctx, record.Restart(func(r *plan.Revision) *plan.Revision { return withRestartOf(r, &w.live.Spec.Template) }, time.Now()))
}

func (w *worker) ensureHolder(ctx context.Context) error {
	holder := w.cache.Holders.Latest(w.key.Namespace, names.Holder(w.key.Name), w.writtenHolder)
	if holder == nil || !metav1.IsControlledBy(holder, w.live) {
		w.holder = ""
		wanted, client := newHolder(w.live), w.options.Client.CoreV1().PodTemplates(w.key.Namespace)
		var err error
		if holder == nil {
			holder, err = client.Create(ctx, wanted, metav1.CreateOptions{})
		} else {
			wanted.ResourceVersion = holder.ResourceVersion
			holder, err = client.Update(ctx, wanted, metav1.UpdateOptions{})
		}
		if apierrors.IsAlreadyExists(err) && w.setErrors > 5 {
			return blocker{fmt.Errorf("PodTemplate %s is not ours, and we need its name to roll pods; delete or rename it", wanted.Name)}
		}
		if err != nil {
			return err
		}
		w.writtenHolder = holder
	}
	w.holder = holder.UID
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

// rebase renews what every snapshot starts from.
func (w *worker) rebase(accepted *state.Accepted, entry config.DaemonSet) {
	before := w.basis
	record, recorded := w.record()
	if w.basis = nil; !recorded || w.live == nil || w.live.DeletionTimestamp != nil || w.live.Annotations[names.Owner] != w.options.ConfigMap.String() ||
		w.live.Annotations[names.Released] != "" {
		return
	}
	basis := w.reader.Basis(accepted.Gate, entry, record, w.live, w.cache.Revisions.List())
	basis.Builtin = w.builtin.present()
	basis.Stored.Holder, basis.Stored.Withdrawn = w.holder, w.withdrawn
	basis.Stored.Observed = basis.Stored.Observed || !basis.Builtin
	w.basis = &basis
	w.wantWhole(time.Now(), before == nil || news(before, &basis))
}

// news reports whether more has changed than the DaemonSet's counts.
func news(a, b *plan.Snapshot) bool {
	return a.Builtin != b.Builtin || a.Rollout != b.Rollout || a.Gate.Taint != b.Gate.Taint || a.Gate.Placement != b.Gate.Placement ||
		a.Record.Desired != b.Record.Desired || a.Stored.UID != b.Stored.UID || a.Stored.Generation != b.Stored.Generation ||
		a.Stored.Hash != b.Stored.Hash || a.Stored.Paused != b.Stored.Paused || a.Stored.Request != b.Stored.Request
}

// letGo releases a DaemonSet that has left the input, and forgets it.
func (w *worker) letGo(ctx context.Context) error {
	w.jobs.Wait()
	if record, recorded := w.record(); recorded && record.Released == "" {
		released, err := Release(ctx, w.options.Client, w.key, w.options.ConfigMap)
		if err != nil {
			return err
		}
		klog.FromContext(ctx).Info("Released the DaemonSet", "result", released.String())
		w.options.Events.Eventf(w.configMapRef(), corev1.EventTypeNormal, "Released", "DaemonSet %s left the ConfigMap: %s", w.key, released)
	}
	for node := range w.refused {
		w.options.Refused(node, w.key, "")
	}
	return w.options.State.Update(ctx, func(s *state.State) {
		delete(s.Records, w.key)
		delete(s.Blocked, w.key)
	})
}
