package manager

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
)

// RenewDeadline is how long a leader goes on writing after it last renewed the Lease.
const RenewDeadline = 10 * time.Second

const (
	leaseDuration = 15 * time.Second
	retryPeriod   = 2 * time.Second
)

// elect calls lead once we hold the Lease, and gives the Lease up only after lead has returned.
func (m *manager) elect(ctx context.Context, lead func(context.Context) error) error {
	client, err := m.client(5, 10, nil)
	if err != nil {
		return err
	}
	host, err := os.Hostname()
	if err != nil {
		return fmt.Errorf("naming this replica: %w", err)
	}
	lock := &fencingLock{fence: &m.fence, Interface: &resourcelock.LeaseLock{
		LeaseMeta:  metav1.ObjectMeta{Namespace: m.ConfigMap.Namespace, Name: m.ConfigMap.Name},
		Client:     client.CoordinationV1(),
		LockConfig: resourcelock.ResourceLockConfig{Identity: host + "_" + string(uuid.NewUUID())},
	}}
	won := make(chan context.Context, 1)
	elector, err := leaderelection.NewLeaderElector(leaderelection.LeaderElectionConfig{
		Name: m.ConfigMap.Name, Lock: lock, LeaseDuration: leaseDuration, RenewDeadline: RenewDeadline, RetryPeriod: retryPeriod, ReleaseOnCancel: true,
		Callbacks: leaderelection.LeaderCallbacks{
			OnStartedLeading: func(term context.Context) { won <- term },
			OnStoppedLeading: func() {},
			// A standby is ready once it can read the Lease, or an update of the Deployment would never go on.
			OnNewLeader: func(identity string) {
				if identity != lock.Identity() {
					m.ready.Store(true)
				}
			},
		},
	})
	if err != nil {
		return err
	}

	campaign, resign := context.WithCancel(context.WithoutCancel(ctx))
	over := make(chan struct{})
	go func() {
		defer close(over)
		elector.Run(campaign)
	}()
	defer func() {
		resign()
		<-over
	}()
	select {
	case <-ctx.Done():
		return nil
	case term := <-won:
		work, stop := context.WithCancel(ctx)
		defer stop()
		defer context.AfterFunc(term, stop)()
		if err := lead(work); err != nil || ctx.Err() != nil {
			return err
		}
		return errors.New("lost the leader Lease")
	}
}

// fence refuses writes once our Lease may have run out. A process that was
// frozen would otherwise go on writing, beside the new leader, until the
// elector notices. Without an election it refuses nothing.
type fence struct{ until atomic.Pointer[time.Time] }

var errFenced = errors.New("not sent, as the leader Lease has not been renewed in time")

func (f *fence) wrap(next http.RoundTripper) http.RoundTripper { return fenced{f, next} }

type fenced struct {
	*fence
	next http.RoundTripper
}

func (f fenced) RoundTrip(request *http.Request) (*http.Response, error) {
	if until := f.until.Load(); until != nil && request.Method != http.MethodGet && time.Now().After(*until) {
		if request.Body != nil {
			return nil, errors.Join(errFenced, request.Body.Close())
		}
		return nil, errFenced
	}
	return f.next.RoundTrip(request)
}

// fencingLock moves the fence with each renewal, counted from before it was sent.
type fencingLock struct {
	resourcelock.Interface
	fence *fence
}

func (l *fencingLock) Create(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	return l.renew(ctx, record, l.Interface.Create)
}

func (l *fencingLock) Update(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	return l.renew(ctx, record, l.Interface.Update)
}

func (l *fencingLock) renew(ctx context.Context, record resourcelock.LeaderElectionRecord, write func(context.Context, resourcelock.LeaderElectionRecord) error) error {
	until := time.Now().Add(RenewDeadline)
	if record.HolderIdentity != l.Identity() {
		// The elector gives the Lease up before it tells us that it has lost it.
		l.fence.until.Store(&time.Time{})
		return write(ctx, record)
	}
	// One request that hangs must leave time for another.
	ctx, cancel := context.WithTimeout(ctx, RenewDeadline/2)
	defer cancel()
	err := write(ctx, record)
	if err == nil {
		l.fence.until.Store(&until)
	}
	return err
}
