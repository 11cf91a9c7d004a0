package daemon

import (
	"encoding/json"
	"errors"
	"os"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/state"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// The fixture of format 2 has every field of a record of its time, those of format 1 among them.
func TestAStoredRecordOpensWhole(t *testing.T) {
	for _, fixture := range []string{"format-2.json", "format-4.json"} {
		t.Run(fixture, func(t *testing.T) { checkOpensWhole(t, fixture) })
	}
}

func checkOpensWhole(t *testing.T, fixture string) {
	content, err := os.ReadFile("../../internal/state/testdata/" + fixture)
	var stored state.State
	if err := errors.Join(err, json.Unmarshal(content, &stored)); err != nil {
		t.Fatal(err)
	}
	key := config.Key{Namespace: "home", Name: "agent"}
	var want, got patch.Object
	if err := errors.Join(json.Unmarshal(stored.Records[key].JSON(), &want), json.Unmarshal(patch.JSON(Records(&stored)[key]), &got)); err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("(-stored +read):\n%s", diff)
	}
}
