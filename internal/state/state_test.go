package state

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func format1(content []byte) *corev1.ConfigMap {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	must(w.Write(content))
	must(0, w.Close())
	return &corev1.ConfigMap{Data: map[string]string{"format": "1"}, BinaryData: map[string][]byte{"state.json.gz": packed.Bytes()}}
}

func format2(content []byte) *corev1.ConfigMap {
	return &corev1.ConfigMap{Data: map[string]string{"format": "2"}, BinaryData: map[string][]byte{"state.json.zst": packer().EncodeAll(content, nil)}}
}

func encoded(s *State) *corev1.ConfigMap {
	cm := &corev1.ConfigMap{}
	must(0, s.Encode(cm))
	return cm
}

func storedText(s *State) []byte {
	return must(unpacker().DecodeAll(encoded(s).BinaryData["state.json.zst"], nil))
}

func diffJSON(want, got []byte) string {
	var a, b patch.Object
	must(0, errors.Join(json.Unmarshal(want, &a), json.Unmarshal(got, &b)))
	return cmp.Diff(a, b)
}

// Each fixture has every field of its format, and must never be changed.
func TestFormat1OpensWhole(t *testing.T) {
	content := must(os.ReadFile("testdata/format-1.json"))
	migrated := must(Decode(encoded(must(Decode(format1(content))))))
	withDefaults := strings.Replace(string(content), `"maxShrink"`, `"maxFailed": "1%", "watch": "30m0s", "maxShrink"`, 1)
	inRoles := struct {
		*State
		Records map[config.Key]json.RawMessage `json:"records"`
	}{migrated, map[config.Key]json.RawMessage{}}
	for key, record := range migrated.Records {
		inRoles.Records[key] = record.JSON()
	}
	if diff := diffJSON([]byte(withDefaults), patch.JSON(inRoles)); diff != "" || !migrated.Released() {
		t.Errorf("(-stored +read):\n%s", diff)
	}
}

func TestLaterFormatsOpenWhole(t *testing.T) {
	for _, format := range []string{"2", "3", "4"} {
		content := must(os.ReadFile("testdata/format-" + format + ".json"))
		stored := format2(content)
		stored.Data["format"] = format
		if diff := diffJSON(content, storedText(must(Decode(stored)))); diff != "" {
			t.Errorf("format %s (-stored +stored again):\n%s", format, diff)
		}
	}
}

// An earlier release would roll the whole fleet, without the steps that it does not know.
func TestOnlyStagingNeedsFormat4(t *testing.T) {
	for rollout, format := range map[config.Rollout]string{config.DefaultRollout(): "2", {PrePull: true}: "4", {Staging: &config.Staging{}}: "4"} {
		if got := encoded(&State{Accepted: &Accepted{Input: config.Input{DaemonSets: []config.DaemonSet{{Rollout: rollout}}}}}).Data["format"]; got != format {
			t.Errorf("%+v is stored in format %s", rollout, got)
		}
	}
}

// An earlier release would open nodes without the rules that it does not know.
func TestOnlyRulesAndRegatingNeedFormat3(t *testing.T) {
	for format, gates := range map[string][]config.Gate{
		"2": {config.DefaultGate()},
		"3": {{Rules: []config.Rule{{CSIDrivers: []string{"d"}}}}, {Regate: config.Regate{AfterReboot: true}}},
	} {
		for _, gate := range gates {
			if got := encoded(&State{Accepted: &Accepted{Input: config.Input{Gate: gate}}}).Data["format"]; got != format {
				t.Errorf("%+v is stored in format %s", gate, got)
			}
		}
	}
}

func TestMissingSettingsTakeTheirDefaults(t *testing.T) {
	accepted := must(Decode(format2([]byte(`{"accepted":{"gate":{"taint":{"key":"k","effect":"NoSchedule"}},"daemonSets":[{"manifest":{},"rollout":{}}]}}`)))).Accepted
	gate := config.DefaultGate()
	gate.Taint = corev1.Taint{Key: "k", Effect: corev1.TaintEffectNoSchedule}
	if diff := cmp.Diff(gate, accepted.Gate) + cmp.Diff(config.DefaultRollout(), accepted.DaemonSets[0].Rollout); diff != "" {
		t.Errorf("(-default +read):\n%s", diff)
	}
}

func TestATemplateIsStoredOnce(t *testing.T) {
	const revision = `{"id":"1","template":"the-template"}`
	s := &State{Records: map[config.Key]Record{{Namespace: "a", Name: "b"}: must(NewRecord([]byte(`{"desired":` + revision + `,"proven":` + revision + `}`)))}}
	if times := bytes.Count(storedText(s), []byte("the-template")); times != 1 {
		t.Errorf("a template that is both desired and proven is stored %d times", times)
	}
}

func TestDamageIsToldFromALaterFormat(t *testing.T) {
	for name, c := range map[string]struct {
		cm    *corev1.ConfigMap
		newer bool
	}{
		"empty":               {&corev1.ConfigMap{}, false},
		"no JSON":             {format1([]byte("{")), false},
		"no revision":         {format1([]byte(`{"records":{"a/b":{}}}`)), false},
		"no manifest":         {format1([]byte(`{"accepted":{"daemonSets":[{}]}}`)), false},
		"not compressed":      {&corev1.ConfigMap{Data: map[string]string{"format": "2"}, BinaryData: map[string][]byte{"state.json.zst": []byte("{}")}}, false},
		"an unknown revision": {format2([]byte(`{"records":{"a/b":{"roles":{"desired":"1","proven":"1"},"revisions":{"1":null}}}}`)), false},
		"a later format":      {&corev1.ConfigMap{Data: map[string]string{"format": "5"}}, true},
	} {
		if _, err := Decode(c.cm); err == nil || errors.Is(err, ErrNewer) != c.newer {
			t.Errorf("%s: got %v", name, err)
		}
	}
}
