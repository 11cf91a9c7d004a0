package state

import (
	"encoding/json"
	"maps"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
)

// Record is one DaemonSet's record in the form in which it is stored. What it means is
// the planner's business, so that the gate can read the state without the planner.
type Record struct {
	// Roles has the ID of the revision in each role, and Revisions has each revision once, by its ID.
	Roles     map[role]string            `json:"roles"`
	Revisions map[string]json.RawMessage `json:"revisions"`
	// Fields are the record's other fields.
	Fields map[string]json.RawMessage `json:"fields"`
}

// role is a field of a record that holds a revision.
type role string

var roles = []role{"desired", "proven", "previous", "restarting"}

// NewRecord takes a record as a JSON object, whose revisions each have an id.
func NewRecord(text []byte) (Record, error) {
	r := Record{Roles: map[role]string{}, Revisions: map[string]json.RawMessage{}}
	if err := json.Unmarshal(text, &r.Fields); err != nil {
		return r, err
	}
	for _, role := range roles {
		revision, has := r.Fields[string(role)]
		if !has {
			continue
		}
		var named struct{ ID string }
		if err := json.Unmarshal(revision, &named); err != nil {
			return r, err
		}
		r.Roles[role], r.Revisions[named.ID] = named.ID, revision
		delete(r.Fields, string(role))
	}
	return r, nil
}

// JSON returns the object that [NewRecord] took.
func (r Record) JSON() []byte {
	fields := map[string]json.RawMessage{}
	maps.Copy(fields, r.Fields)
	for role, id := range r.Roles {
		fields[string(role)] = r.Revisions[id]
	}
	return patch.JSON(fields)
}

func (r Record) whole() bool {
	has := func(role role) bool { return r.Roles[role] != "" && len(r.Revisions[r.Roles[role]]) > len("null") }
	return has("desired") && has("proven")
}

// released is the UID of the ConfigMap from which `release` took the DaemonSet, if it has.
func (r Record) released() (uid types.UID) {
	_ = json.Unmarshal(r.Fields["released"], &uid) // the field is mostly absent
	return uid
}

// RollingSince is when the rollout that is under way began, or zero if none is.
func (r Record) RollingSince() (began time.Time) {
	if string(r.Fields["settled"]) != "true" {
		_ = json.Unmarshal(r.Fields["began"], &began) // a DaemonSet with no record has no rollout
	}
	return began
}
