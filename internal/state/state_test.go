package state

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"os"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
)

func stored(t *testing.T, format string, content []byte) *corev1.ConfigMap {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	if _, err := w.Write(content); err != nil || w.Close() != nil {
		t.Fatal(err)
	}
	return &corev1.ConfigMap{Data: map[string]string{"format": format}, BinaryData: map[string][]byte{"state.json.gz": packed.Bytes()}}
}

// The fixture has every field of format 1, and must never be changed.
func TestFormat1OpensWhole(t *testing.T) {
	content, err := os.ReadFile("testdata/format-1.json")
	if err != nil {
		t.Fatal(err)
	}
	opened, err := Decode(stored(t, "1", content))
	if err != nil {
		t.Fatal(err)
	}
	again := &corev1.ConfigMap{}
	if err := opened.Encode(again); err != nil {
		t.Fatal(err)
	}
	reopened, err := Decode(again)
	var want, got patch.Object
	if err := errors.Join(err, json.Unmarshal(content, &want), json.Unmarshal(patch.JSON(reopened), &got)); err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("(-stored +read):\n%s", diff)
	}
}

func TestDamageIsToldFromALaterFormat(t *testing.T) {
	for name, c := range map[string]struct {
		cm    *corev1.ConfigMap
		newer bool
	}{
		"empty":          {&corev1.ConfigMap{}, false},
		"no JSON":        {stored(t, "1", []byte("{")), false},
		"no revision":    {stored(t, "1", []byte(`{"records":{"a/b":{}}}`)), false},
		"no manifest":    {stored(t, "1", []byte(`{"accepted":{"daemonSets":[{}]}}`)), false},
		"a later format": {stored(t, "2", []byte("{}")), true},
	} {
		if _, err := Decode(c.cm); err == nil || errors.Is(err, ErrNewer) != c.newer {
			t.Errorf("%s: got %v", name, err)
		}
	}
}
