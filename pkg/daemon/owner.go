package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/klog/v2"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/backoff"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/state"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// owner brings the record, the DaemonSet and what that owns in line with the input.
type owner struct {
	*scope
	object  *daemonSetObject
	records *recordKeeper
	history historyKeeper
	// awaitJobs returns when no pod is being written.
	awaitJobs func()

	// accepted is the input of the last sync. It is nil if that found the DaemonSet not to be ours to manage.
	accepted *state.Accepted
	due      time.Time // of the next sync; zero if there is none
	errors   int       // syncs that failed in a row
	deniedAt time.Time // when a pod write last lacked a permission
}

func newOwner(s *scope, awaitJobs func()) *owner {
	object := &daemonSetObject{scope: s}
	return &owner{
		scope: s, object: object, records: &recordKeeper{scope: s, object: object}, history: historyKeeper{scope: s, object: object}, awaitJobs: awaitJobs,
	}
}

// isDue reports whether to sync now. After errors a change does not cut the back-off short, or our own writes would.
func (o *owner) isDue(changed bool) bool {
	return changed && (o.errors < 2 || o.due.IsZero()) || due(o.due)
}

// denialLasts is longer than the back-off of a write that was denied.
const denialLasts = 20 * time.Second

func (o *owner) podWriteDenied() { o.deniedAt, o.due = time.Now(), cmp.Or(o.due, time.Now()) }

// requestSeen notes that a whole plan had nothing more to do about the request annotation, which can go.
func (o *owner) requestSeen() {
	if request := o.object.live.Annotations[names.Request]; request != "" && o.object.answered != request {
		o.object.answered, o.due = request, time.Now()
	}
}

// rollbackSeen notes whether a whole plan had a rollback under way. If not, a template that waits can go ahead.
func (o *owner) rollbackSeen(snapshot *plan.Snapshot, underWay bool) {
	o.records.idleAttempt = time.Time{}
	if underWay {
		return
	}
	o.records.idleAttempt = snapshot.Record.Since
	// After an error a sync is due already, with a back-off.
	if snapshot.TemplateWaits {
		o.due = cmp.Or(o.due, time.Now())
	}
}

// sync reports whether the DaemonSet has left our hands for good.
func (o *owner) sync(ctx context.Context) (gone bool) {
	o.due, o.accepted = time.Time{}, nil
	current := o.State.Get()
	entry, wanted := current.Input().Find(o.key)
	var err error
	switch {
	case !wanted && current.Accepted != nil:
		if err = o.letGo(ctx); err == nil {
			return true
		}
	case !o.cache.Synced():
		denial := o.cache.Denial()
		if denial == nil {
			return false
		}
		err = missing(denial)
	case wanted:
		o.accepted = current.Accepted
		if err = o.own(ctx, entry); err == nil && time.Since(o.deniedAt) < denialLasts {
			err = missing(fmt.Errorf("no permission to write pods in namespace %s", o.key.Namespace))
		}
	}
	if ctx.Err() == nil {
		o.noteOutcome(ctx, err)
	}
	return false
}

func (o *owner) own(ctx context.Context, entry config.DaemonSet) error {
	live := o.object.refresh()
	record, recorded := o.records.get()
	switch uid := o.accepted.UID; {
	case live != nil && live.Annotations[names.Released] == string(uid):
		if !recorded {
			record = Adoption(live, time.Now())
		}
		if record.Released == uid {
			return nil
		}
		// The command waits for this record before it touches the pods.
		o.awaitJobs()
		o.metrics.forget(o.key)
		record.Released = uid
		return o.records.save(ctx, record)
	case live == nil && record.Released == uid, live != nil && live.DeletionTimestamp != nil:
		return nil
	case !recorded || record.Released != "":
		if err := o.records.adopt(ctx, entry); err != nil {
			return err
		}
	}
	if err := o.records.honourRestart(ctx); err != nil {
		return err
	}
	if err := o.store(ctx, entry); err != nil {
		return errors.Join(err, o.records.replaceRefusedTemplate(ctx, entry, err))
	}
	o.builtin.observe(o.object.live, o.object.revisions())
	err := errors.Join(o.records.resolve(ctx, entry, true), o.object.ensureHolder(ctx, o.errors))
	if err == nil && !o.builtin.present() {
		err = o.history.keep(ctx)
	}
	return err
}

func (o *owner) store(ctx context.Context, entry config.DaemonSet) error {
	record, _ := o.records.get()
	stored, err := o.object.store(ctx, o.accepted.Gate, entry.Manifest, record.Proven)
	if err != nil || stored.Equal(record.Proven) {
		return err
	}
	return o.records.save(ctx, record.Respell(stored))
}

// snapshotBase is what every snapshot starts from after the last sync, or nil if the pods are not ours to touch.
func (o *owner) snapshotBase() *plan.Snapshot {
	record, recorded := o.records.get()
	live := o.object.live
	if o.accepted == nil || !recorded || live == nil || live.DeletionTimestamp != nil ||
		live.Annotations[names.Owner] != o.ConfigMap.String() || live.Annotations[names.Released] != "" {
		return nil
	}
	entry, _ := o.accepted.Find(o.key)
	base := o.object.reader.Basis(o.accepted.Gate, entry, record, live, o.cache.Revisions.List())
	base.Builtin, base.Drivers = o.builtin.present(), o.accepted.DriversOf(entry)
	base.Stored.Holder, base.Stored.Withdrawn = o.object.holder, o.object.withdrawn
	base.Stored.Observed = base.Stored.Observed || !base.Builtin
	// No pod is replaced while we cannot tell which drivers its node has.
	if len(base.Drivers) > 0 && !o.Caches.CSINodesSynced() {
		base.Stored.Holder, o.due = "", view.Sooner(o.due, time.Now().Add(time.Second))
	}
	return &base
}

// letGo hands back a DaemonSet that has left the input, and forgets it.
func (o *owner) letGo(ctx context.Context) error {
	o.awaitJobs()
	if record, recorded := o.records.get(); recorded && record.Released == "" {
		switch released, err := Release(ctx, o.Client, o.key, o.ConfigMap); {
		// Trying again would not help: its namespace or our Role there is gone.
		case unauthorized(err):
			klog.FromContext(ctx).Error(err, "Forgot the DaemonSet without releasing it")
			o.Events.Eventf(o.configMapRef(), corev1.EventTypeWarning, "Forgotten",
				"DaemonSet %s left the ConfigMap, and the controller has no access to its namespace. If it still exists it stays OnDelete; "+
					"to release it, grant the Role again, put it back in the ConfigMap, and remove it once more", o.key)
		case err != nil:
			return err
		default:
			klog.FromContext(ctx).Info("Released the DaemonSet", "result", released.String())
			o.Events.Eventf(o.configMapRef(), corev1.EventTypeNormal, "Released", "DaemonSet %s left the ConfigMap: %s", o.key, released)
		}
	}
	return o.State.Update(ctx, func(s *state.State) {
		delete(s.Records, o.key)
		delete(s.Blocked, o.key)
	})
}

// blocker is an error that only a person can fix.
type blocker struct{ error }

func missing(permission error) error {
	return blocker{fmt.Errorf("%w; add the namespace to the chart's `namespaces`, or grant its Role there", permission)}
}

var syncBackoff = backoff.Doubling{First: 50 * time.Millisecond, Most: 5 * time.Second}

func (o *owner) noteOutcome(ctx context.Context, err error) {
	_, blocked := errors.AsType[blocker](err)
	blocked = blocked || refuses(err) || errors.Is(err, state.ErrTooLarge) || apierrors.IsNotFound(err) && o.object.live == nil
	message := ""
	switch {
	case blocked:
		message = view.Line(err.Error())
	case apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err):
		klog.FromContext(ctx).V(2).Info("The DaemonSet has changed meanwhile", "err", err)
	case err != nil:
		klog.FromContext(ctx).Error(err, "Cannot sync the DaemonSet; will try again")
	}
	if (err == nil || blocked) && o.State.Get().Blocked[o.key] != message {
		err = errors.Join(err, o.block(ctx, message))
	}
	o.metrics.setBlocked(o.key, o.State.Get().Blocked[o.key] != "")
	if err == nil {
		o.errors = 0
		return
	}
	o.due = time.Now().Add(syncBackoff.After(o.errors + 1))
	// Conflicts come with every status write of the built-in controller, and pass as quickly.
	if !apierrors.IsConflict(err) {
		o.errors++
	}
}

func (o *owner) block(ctx context.Context, message string) error {
	err := o.State.Update(ctx, func(s *state.State) {
		s.Blocked[o.key] = message
		if message == "" {
			delete(s.Blocked, o.key)
		}
	})
	if err == nil && message != "" {
		klog.FromContext(ctx).Error(errors.New(message), "Cannot manage the DaemonSet")
		o.Events.Eventf(o.configMapRef(), corev1.EventTypeWarning, "DaemonSetBlocked", "Cannot manage DaemonSet %s: %s", o.key, message)
	}
	return err
}

func (o *owner) configMapRef() *corev1.ObjectReference {
	ref := &corev1.ObjectReference{APIVersion: "v1", Kind: "ConfigMap", Namespace: o.ConfigMap.Namespace, Name: o.ConfigMap.Name}
	if accepted := o.State.Get().Accepted; accepted != nil {
		ref.UID = accepted.UID
	}
	return ref
}
