package daemon

import (
	"context"
	"encoding/json"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	"k8s.io/utils/ptr"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/state"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// recordKeeper stores one DaemonSet's record, and takes changes of the template into it.
type recordKeeper struct {
	*scope
	object *daemonSetObject
	// current is the stored record, which nobody else writes. It is nil until it has been read.
	current *plan.Record

	// source is the hash of manifest, which is kept so that it is computed once.
	manifest *appsv1.DaemonSet
	source   string
	// waited is set once manifest has had to wait for a rollback, so that it is not rendered again and again.
	waited bool
	// idleAttempt is the Since of the record for which the last whole plan found no rollback under way, or zero.
	idleAttempt time.Time
}

// Records reads the records of a state. One that cannot be read is left out, so
// that its DaemonSet is adopted again as it runs.
func Records(s *state.State) map[config.Key]plan.Record {
	records := map[config.Key]plan.Record{}
	for key, stored := range s.Records {
		if record := readRecord(stored); record != nil {
			records[key] = *record
		}
	}
	return records
}

func readRecord(stored state.Record) *plan.Record {
	var record plan.Record
	if json.Unmarshal(stored.JSON(), &record) != nil || record.Desired == nil || record.Proven == nil {
		return nil
	}
	return &record
}

func (k *recordKeeper) get() (plan.Record, bool) {
	if stored, found := k.State.Get().Records[k.key]; found && k.current == nil {
		k.current = readRecord(stored)
	}
	return ptr.Deref(k.current, plan.Record{}), k.current != nil
}

// save stores the record, and announces what has been added to it.
func (k *recordKeeper) save(ctx context.Context, record plan.Record) error {
	before, _ := k.get()
	stored, err := state.NewRecord(patch.JSON(record))
	if err != nil {
		return err
	}
	if err := k.State.Update(ctx, func(s *state.State) { s.Records[k.key] = stored }); err != nil {
		return err
	}
	k.current = &record
	k.announce(ctx, before, record)
	return nil
}

// adopt starts the record. What runs is proven, so that no pod restarts.
func (k *recordKeeper) adopt(ctx context.Context, entry config.DaemonSet) error {
	if live := k.object.live; live != nil {
		if err := checkOwnable(live, entry.Manifest, k.ConfigMap); err != nil {
			return blocker{err}
		}
		return k.save(ctx, Adoption(live, time.Now()))
	}
	revision, err := Render(ctx, k.Client, entry.Manifest, nil)
	if err != nil {
		return err
	}
	record := plan.NewRecord(revision, time.Now())
	record.Source = Source(entry.Manifest)
	return k.save(ctx, record)
}

// resolve makes the manifest's template the desired revision, if it has changed. If mayWait is set, one that
// would be a candidate waits for a rollback: see [AwaitsRollback].
func (k *recordKeeper) resolve(ctx context.Context, entry config.DaemonSet, mayWait bool) error {
	if k.manifest != entry.Manifest {
		k.manifest, k.source, k.waited = entry.Manifest, Source(entry.Manifest), false
	}
	record, _ := k.get()
	waits := mayWait && AwaitsRollback(record, entry) && !k.idleAttempt.Equal(record.Since)
	if record.Source == k.source || waits && k.waited {
		return nil
	}
	revision, err := Render(ctx, k.Client, entry.Manifest, k.object.live)
	if err != nil {
		return err
	}
	record = Propose(record, revision, time.Now())
	if k.waited = waits && record.Candidate() != nil; k.waited {
		return nil
	}
	record.Source = k.source
	return k.save(ctx, record)
}

// replaceRefusedTemplate lets a new manifest follow a proven template that the apiserver no longer takes.
func (k *recordKeeper) replaceRefusedTemplate(ctx context.Context, entry config.DaemonSet, storing error) error {
	switch record, _ := k.get(); {
	case !refuses(storing) || record.Source == Source(entry.Manifest):
		return nil
	case k.object.live == nil:
		return k.adopt(ctx, entry)
	default:
		return k.resolve(ctx, entry, false)
	}
}

// honourRestart starts a release for `kubectl rollout restart`, before the DaemonSet gets its proven template back.
func (k *recordKeeper) honourRestart(ctx context.Context) error {
	record, _ := k.get()
	live := k.object.live
	if live == nil || !restartedAt(&live.Spec.Template).After(LastRestart(record)) {
		return nil
	}
	// We stored this restart ourselves, and have rolled it back since.
	if live.Annotations[names.StoredRevision] == string(k.object.reader.template(live).own.ID) {
		return nil
	}
	return k.save(ctx, record.Restart(func(r *plan.Revision) *plan.Revision { return withRestartOf(r, &live.Spec.Template) }, time.Now()))
}
