package state

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/klog/v2"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

const (
	// largestStored leaves room in a ConfigMap for the keys and the format.
	largestStored = corev1.MaxSecretSize - 1<<10
	// reserved is for the history, the findings, and the defaults that the apiserver adds to templates.
	reserved = 96 << 10
)

// ErrTooLarge marks a state that does not fit in its ConfigMap.
var ErrTooLarge = errors.New("the state does not fit in its ConfigMap")

// Store is the leader's copy of the state. While it runs, that copy is the
// truth, and a ConfigMap that differs is written again.
type Store struct {
	client  typedcorev1.ConfigMapInterface
	name    string
	current atomic.Pointer[State]
	// bypassEnd is the subcommand's to write, unlike the rest.
	bypassEnd atomic.Pointer[time.Time]

	mu      sync.Mutex        // one write at a time
	written *corev1.ConfigMap // the current state as stored; nil before the first write
}

// Open reads the state. If it is missing or damaged, the store starts empty:
// the live DaemonSets then count as proven, and no pod restarts.
func Open(ctx context.Context, client typedcorev1.ConfigMapInterface, name string) (*Store, error) {
	s := &Store{client: client, name: name}
	s.current.Store(&State{})
	s.bypassEnd.Store(&time.Time{})
	cm, err := client.Get(ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return s, nil
	}
	if err != nil {
		return nil, fmt.Errorf("reading the state: %w", err)
	}
	s.NoteBypass(cm)
	switch decoded, err := Decode(cm); {
	case errors.Is(err, ErrNewer):
		return nil, err
	case err != nil:
		klog.FromContext(ctx).Error(err, "Starting again from the ConfigMap and the live DaemonSets")
	default:
		s.current.Store(decoded)
		s.written = cm
	}
	return s, nil
}

// Get returns the current state, which the caller must not change.
func (s *Store) Get() *State { return s.current.Load() }

// Update stores a change, which Get shows only once it is stored. The change
// may write to the state's own fields and maps, and to nothing they point to.
func (s *Store) Update(ctx context.Context, change func(*State)) error {
	return s.update(ctx, change, largestStored)
}

// Accept stores a new input. It fails with [ErrTooLarge] unless that leaves room
// for what its rollouts will add.
func (s *Store) Accept(ctx context.Context, in *config.Input, cm *corev1.ConfigMap) error {
	return s.update(ctx, func(next *State) { next.Accept(in, cm, time.Now()) }, largestStored-reserved)
}

func (s *Store) update(ctx context.Context, change func(*State), limit int) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	next := *s.Get()
	records, blocked := map[config.Key]Record{}, map[config.Key]string{}
	maps.Copy(records, next.Records)
	maps.Copy(blocked, next.Blocked)
	next.Records, next.Blocked = records, blocked
	change(&next)
	if err := s.write(ctx, &next, limit); err != nil {
		return err
	}
	s.current.Store(&next)
	return nil
}

// Restore writes the state again if the ConfigMap has been deleted or changed.
// Seen is the ConfigMap in a cache, or nil.
func (s *Store) Restore(ctx context.Context, seen *corev1.ConfigMap) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.written == nil || s.holds(seen) {
		return nil
	}
	fresh, err := s.client.Get(ctx, s.name, metav1.GetOptions{})
	if err == nil && s.holds(fresh) || err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	klog.FromContext(ctx).Info("Writing the state again, as its ConfigMap was deleted or changed", "configMap", s.name)
	return s.write(ctx, s.Get(), largestStored)
}

func (s *Store) holds(cm *corev1.ConfigMap) bool {
	return cm != nil && maps.Equal(cm.Data, s.written.Data) && equality.Semantic.DeepEqual(cm.BinaryData, s.written.BinaryData)
}

func (s *Store) write(ctx context.Context, state *State, limit int) error {
	content := corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: s.name}}
	if err := state.Encode(&content); err != nil {
		return err
	}
	size := len(content.BinaryData[contentKey])
	if size > limit {
		return fmt.Errorf("%w: it would take %d KiB when compressed, and there is room for %d KiB", ErrTooLarge, size>>10, limit>>10)
	}
	// The report stays if there is room for it.
	if s.written != nil {
		if report := s.written.BinaryData[reportKey]; report != nil && size+len(report) <= largestStored {
			content.BinaryData[reportKey] = report
		}
	}
	return s.replace(ctx, content)
}

// replace is guarded by resource version even though the leader is the only writer
// of the content: a request that was given up on must not land after a later one.
func (s *Store) replace(ctx context.Context, content corev1.ConfigMap) error {
	stored, err := s.put(ctx, content, s.written)
	if apierrors.IsConflict(err) || apierrors.IsNotFound(err) || apierrors.IsAlreadyExists(err) {
		switch stored, err = s.client.Get(ctx, s.name, metav1.GetOptions{}); {
		case apierrors.IsNotFound(err):
			stored, err = s.put(ctx, content, nil)
		case err == nil:
			stored, err = s.put(ctx, content, stored)
		}
	}
	if err != nil {
		return fmt.Errorf("storing the state in ConfigMap %s: %w", s.name, err)
	}
	s.written = stored
	return nil
}

func (s *Store) put(ctx context.Context, content corev1.ConfigMap, over *corev1.ConfigMap) (*corev1.ConfigMap, error) {
	if over == nil {
		content.ObjectMeta = metav1.ObjectMeta{Name: s.name}
		return s.client.Create(ctx, &content, metav1.CreateOptions{})
	}
	content.ObjectMeta = over.ObjectMeta
	return s.client.Update(ctx, &content, metav1.UpdateOptions{})
}
