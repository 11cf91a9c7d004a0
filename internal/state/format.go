package state

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"sync"

	"github.com/klauspost/compress/zstd"
	corev1 "k8s.io/api/core/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// format goes up only with a change that an older release would misread, and
// Decode must then migrate from every earlier one.
//
// Format 4 is a [State] as JSON under zstd. Format 3 is the same without the settings
// of staged rollouts, and format 2 also lacks gate.rules and gate.regate.
// Format 1 was gzipped, and had a record's revisions in their roles.
const format = 4

// lowestFormat is the one to write, so that a downgrade is easy for those who use nothing new.
func (s *State) lowestFormat() int {
	staged := func(ds config.DaemonSet) bool { return ds.Rollout.Staging != nil || ds.Rollout.PrePull }
	switch in := s.Input(); {
	case in == nil:
		return 2
	case slices.ContainsFunc(in.DaemonSets, staged):
		return 4
	case len(in.Gate.Rules) > 0 || in.Gate.Regate.On():
		return 3
	default:
		return 2
	}
}

const (
	formatKey         = "format"
	contentKey        = "state.json.zst"
	format1ContentKey = "state.json.gz"

	// largestUnpacked bounds the memory that a damaged state can take.
	largestUnpacked = 128 << 20
)

// ErrNewer marks state that a later release wrote, which must be left as it is.
var ErrNewer = errors.New("the state was written by a later release")

// A manifest and its revisions are nearly the same text. The window of zstd spans
// them all, so that text takes room once; that of gzip is 32 KiB. Only an invalid
// option makes these two fail.
var (
	packer = sync.OnceValue(func() *zstd.Encoder {
		encoder, _ := zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1), zstd.WithWindowSize(4<<20), zstd.WithLowerEncoderMem(true))
		return encoder
	})
	unpacker = sync.OnceValue(func() *zstd.Decoder {
		decoder, _ := zstd.NewReader(nil, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxMemory(largestUnpacked))
		return decoder
	})
)

// Encode writes the state into a ConfigMap.
func (s *State) Encode(cm *corev1.ConfigMap) error {
	text, err := json.Marshal(s)
	if err != nil {
		return err
	}
	cm.Data = map[string]string{formatKey: strconv.Itoa(s.lowestFormat())}
	cm.BinaryData = map[string][]byte{contentKey: packer().EncodeAll(text, nil)}
	return nil
}

// Decode reads the state from its ConfigMap, in any format up to today's.
func Decode(cm *corev1.ConfigMap) (*State, error) {
	s := &State{}
	version, err := strconv.Atoi(cm.Data[formatKey])
	switch {
	case err != nil || version < 1:
		return nil, fmt.Errorf("ConfigMap %s/%s has no format version", cm.Namespace, cm.Name)
	case version > format:
		return nil, fmt.Errorf("%w: ConfigMap %s/%s has format %d, and this release reads up to %d; run the later release, or delete that ConfigMap to start from the live DaemonSets",
			ErrNewer, cm.Namespace, cm.Name, version, format)
	case version == 1:
		err = s.readFormat1(cm.BinaryData[format1ContentKey])
	default:
		err = s.read(cm.BinaryData[contentKey])
	}
	if err == nil {
		err = s.checkWhole()
	}
	if err != nil {
		return nil, fmt.Errorf("ConfigMap %s/%s is damaged: %w", cm.Namespace, cm.Name, err)
	}
	return s, nil
}

// readFormat1 converts only the form of the records. Each field means what it did, and the newer ones start unset.
func (s *State) readFormat1(packed []byte) error {
	r, err := gzip.NewReader(bytes.NewReader(packed))
	if err != nil {
		return err
	}
	text, err := io.ReadAll(io.LimitReader(r, largestUnpacked))
	if err != nil {
		return err
	}
	old := struct {
		*State
		Records map[config.Key]json.RawMessage `json:"records"`
	}{State: s}
	if err := json.Unmarshal(text, &old); err != nil {
		return err
	}
	s.Records = map[config.Key]Record{}
	for key, record := range old.Records {
		if s.Records[key], err = NewRecord(record); err != nil {
			return err
		}
	}
	return nil
}

func (s *State) read(packed []byte) error {
	text, err := unpacker().DecodeAll(packed, nil)
	if err != nil {
		return err
	}
	return json.Unmarshal(text, s)
}

func (s *State) checkWhole() error {
	for key, record := range s.Records {
		if !record.whole() {
			return fmt.Errorf("the record of %s lacks a revision", key)
		}
	}
	if s.Accepted != nil && slices.ContainsFunc(s.Accepted.DaemonSets, func(ds config.DaemonSet) bool { return ds.Manifest == nil }) {
		return errors.New("the accepted input lacks a manifest")
	}
	return nil
}
