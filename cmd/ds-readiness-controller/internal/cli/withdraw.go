package cli

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

const (
	// leaseSilence is how long a Lease may go unchanged before we take its holder to be gone. A leader renews it every 2 s.
	leaseSilence = 5 * time.Second
	// jobTimeout covers the three writes that replace a pod, each behind a webhook that takes the most time allowed.
	jobTimeout = 100 * time.Second
)

// withdraw tells a running controller to leave the DaemonSets alone, and waits until it has finished the
// writes that it has begun. One that landed later could leave a pod behind our scheduling gate for good.
func (s *session) withdraw(ctx context.Context, keys []config.Key, uid types.UID) error {
	for _, key := range keys {
		if err := daemon.Withdraw(ctx, s.client, key, s.key, uid); err != nil {
			return fmt.Errorf("releasing %s: %w", key, err)
		}
	}
	answered := func(ctx context.Context) (bool, error) {
		inst, err := s.load(ctx)
		return !slices.ContainsFunc(slices.Collect(maps.Values(inst.Records)), func(r plan.Record) bool { return r.Released == "" }), err
	}
	for began, first := time.Now(), true; time.Since(began) < jobTimeout; first = false {
		before := s.leaseVersion(ctx)
		if pollUntil(ctx, leaseSilence, answered) == nil || s.leaseVersion(ctx) == before {
			return ctx.Err()
		}
		if first {
			s.remark("Waiting for the controller to finish the writes that it has begun.")
		}
	}
	s.remark("The controller runs and has not answered in %s, so this goes on without it. Afterwards, delete any pod that stays SchedulingGated.", jobTimeout)
	return ctx.Err()
}

// leaseVersion changes for as long as a leader runs, whatever its clock says. It is empty if the Lease cannot be read.
func (s *session) leaseVersion(ctx context.Context) string {
	lease, err := s.client.CoordinationV1().Leases(s.key.Namespace).Get(ctx, s.key.Name, metav1.GetOptions{})
	if err != nil {
		return ""
	}
	return lease.ResourceVersion
}
