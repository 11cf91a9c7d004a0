package state

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
)

// The gate's report and a bypass are kept in the state's ConfigMap, so that whoever can
// run a subcommand can read them. They are no part of the format: both can be lost.

const reportKey = "gate.json.zst"

// Report returns the report that is stored in the state's ConfigMap, or nil.
func Report(cm *corev1.ConfigMap) []byte {
	text, err := unpacker().DecodeAll(cm.BinaryData[reportKey], nil)
	if err != nil {
		return nil
	}
	return text
}

// Publish stores the gate's report, unless that is the one which is stored. Nil removes it. It returns the
// size of what it wrote, and fails with [ErrTooLarge] if the state leaves too little room.
func (s *Store) Publish(ctx context.Context, report []byte) (written int, err error) {
	var packed []byte
	if report != nil {
		packed = packer().EncodeAll(report, nil)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.written == nil || string(s.written.BinaryData[reportKey]) == string(packed) {
		return 0, nil
	}
	// The state is written as it is stored, which may be in an earlier format.
	content := s.written.DeepCopy()
	if content.BinaryData[reportKey] = packed; packed == nil {
		delete(content.BinaryData, reportKey)
	}
	for _, data := range content.BinaryData {
		written += len(data)
	}
	if written > largestStored {
		return 0, fmt.Errorf("%w with the gate's report", ErrTooLarge)
	}
	if err := s.replace(ctx, *content); err != nil {
		return 0, err
	}
	return written, nil
}

// BypassEnd is when `gate bypass` ends, by the state's ConfigMap. It is zero if there has been none, or cm is nil.
func BypassEnd(cm *corev1.ConfigMap) time.Time {
	if cm == nil {
		return time.Time{}
	}
	// A value that cannot be read gives zero, and so opens nothing.
	end, _ := time.Parse(time.RFC3339, cm.Annotations[names.BypassUntil])
	return end
}

// BypassEnd is when the last bypass that the store has seen ends.
func (s *Store) BypassEnd() time.Time { return *s.bypassEnd.Load() }

// NoteBypass takes the bypass from the ConfigMap in a cache, which may be nil. It reports whether that is a change.
func (s *Store) NoteBypass(seen *corev1.ConfigMap) bool {
	end := BypassEnd(seen)
	return !s.bypassEnd.Swap(&end).Equal(end)
}
