package cli

import (
	"context"
	"errors"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/dsreadinesscontroller/ds-readiness-controller/cmd/ds-readiness-controller/internal/manager"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/state"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon"
)

const (
	// leaseInterval is how long we wait for the controller before each look at its Lease.
	leaseInterval = 5 * time.Second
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
	if doubt := s.awaitWithdrawal(ctx, keys, uid); doubt != nil && ctx.Err() == nil {
		s.remark("Going on without the controller's answer: %v. Afterwards, delete any pod that stays SchedulingGated.", doubt)
	}
	return ctx.Err()
}

// awaitWithdrawal returns nil once the controller has answered, or none runs. Otherwise it says why we cannot be sure.
func (s *session) awaitWithdrawal(ctx context.Context, keys []config.Key, uid types.UID) error {
	unanswered := keys
	answered := func(ctx context.Context) (bool, error) {
		left, err := s.unanswered(ctx, unanswered, uid)
		if err == nil {
			unanswered = left
		}
		return len(unanswered) == 0, err
	}
	// An error here comes again below.
	version, _ := s.leaseVersion(ctx)
	renewedAt, told := time.Now(), false
	for began := time.Now(); time.Since(began) < jobTimeout && ctx.Err() == nil; {
		err := pollUntil(ctx, leaseInterval, answered)
		if err == nil {
			return nil
		}
		latest, leaseErr := s.leaseVersion(ctx)
		switch {
		case leaseErr == nil && (latest == "" || latest == version && time.Since(renewedAt) >= manager.RenewDeadline):
			return nil
		case errors.Is(err, state.ErrNewer) || apierrors.IsForbidden(err):
			return err
		case apierrors.IsForbidden(leaseErr):
			return leaseErr
		case leaseErr == nil && latest != version:
			version, renewedAt = latest, time.Now()
			if !told {
				s.remark("Waiting for the controller to finish its writes for %s.", unanswered)
				told = true
			}
		}
	}
	return fmt.Errorf("none has come for %s in %s", unanswered, jobTimeout)
}

// unanswered picks the DaemonSets that the controller has yet to let go of. It marks one that was
// missing and has been stored again, or the controller would take it back after the command.
func (s *session) unanswered(ctx context.Context, keys []config.Key, uid types.UID) ([]config.Key, error) {
	inst, err := s.load(ctx)
	if err != nil {
		return nil, err
	}
	var left []config.Key
	for _, key := range keys {
		if _, managed := inst.managed(key); !managed {
			continue
		}
		ds, err := existing(s.client.AppsV1().DaemonSets(key.Namespace).Get(ctx, key.Name, metav1.GetOptions{}))
		if ds != nil && err == nil && ds.Annotations[names.Released] == "" {
			err = daemon.Withdraw(ctx, s.client, key, s.key, uid)
		}
		if err != nil {
			return nil, err
		}
		if cannotBeStored := ds == nil && inst.Blocked[key] != ""; !cannotBeStored {
			left = append(left, key)
		}
	}
	return left, nil
}

// leaseVersion changes for as long as a leader runs, whatever its clock says. It is empty if nobody holds the Lease.
func (s *session) leaseVersion(ctx context.Context) (string, error) {
	lease, err := existing(s.client.CoordinationV1().Leases(s.key.Namespace).Get(ctx, s.key.Name, metav1.GetOptions{}))
	if err != nil || lease == nil || ptr.Deref(lease.Spec.HolderIdentity, "") == "" {
		return "", err
	}
	return lease.ResourceVersion, nil
}
