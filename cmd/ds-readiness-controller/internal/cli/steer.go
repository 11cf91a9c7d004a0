package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// answerTimeout covers a change of leader.
const answerTimeout = 30 * time.Second

// steer annotates DaemonSets, and waits until the controller has acted on each request.
// The annotations go on the DaemonSet because the controller alone writes the state.
func (s *session) steer(ctx context.Context, picked []config.DaemonSet, annotations func(config.Key) patch.Object) error {
	for _, entry := range picked {
		key := entry.Key()
		client := s.client.AppsV1().DaemonSets(key.Namespace)
		body := patch.Object{"metadata": patch.Object{"annotations": annotations(key)}}
		if _, err := client.Patch(ctx, key.Name, types.MergePatchType, patch.JSON(body), metav1.PatchOptions{}); err != nil {
			return err
		}
		err := wait.PollUntilContextTimeout(ctx, pollInterval, answerTimeout, true, func(ctx context.Context) (bool, error) {
			ds, err := client.Get(ctx, key.Name, metav1.GetOptions{})
			return err == nil && ds.Annotations[names.Request] == "", err
		})
		if err != nil {
			return fmt.Errorf("the controller has not answered for %s (%w); the request stands until it runs, or until you remove the annotation %s", key, err, names.Request)
		}
	}
	return nil
}

func (s *session) confirm(picked []config.DaemonSet, message string) error {
	var done standings
	for _, entry := range picked {
		done = append(done, standing{DaemonSet: entry.Key(), Done: true, Message: message})
	}
	return s.print(done)
}

func (s *session) pause(ctx context.Context, named []string) error {
	_, picked, err := s.loadPicked(ctx, named)
	if err != nil {
		return err
	}
	if err := s.steer(ctx, picked, func(config.Key) patch.Object { return patch.Object{names.Paused: "true"} }); err != nil {
		return err
	}
	return s.confirm(picked, "paused")
}

func (s *session) resume(ctx context.Context, named []string) error {
	inst, picked, err := s.loadPicked(ctx, named)
	if err != nil {
		return err
	}
	for _, entry := range picked {
		if entry.Rollout.Paused {
			return fmt.Errorf("%s is paused by the ConfigMap; remove `paused: true` from its %s", entry.Key(), config.SettingsKey)
		}
	}
	err = s.steer(ctx, picked, func(key config.Key) patch.Object {
		annotations := patch.Object{names.Paused: nil}
		if record := inst.Records[key]; record.Halted() {
			annotations[names.Request] = plan.Request{Verb: plan.Resume, Revision: record.Desired.ID}.String()
		}
		return annotations
	})
	if err != nil {
		return err
	}
	return s.confirm(picked, "resumed")
}

func (s *session) promote(ctx context.Context, named []string) error {
	return s.request(ctx, named, plan.Promote, "promoted", func(r plan.Record) bool { return r.Desired.ID != r.Proven.ID || r.Halted() })
}

func (s *session) abort(ctx context.Context, named []string) error {
	return s.request(ctx, named, plan.Abort, "aborted, and rolling back", plan.Record.Reversible)
}

// request names the revision that it saw, so that it cannot hit a later one.
func (s *session) request(ctx context.Context, named []string, verb plan.Verb, message string, applies func(plan.Record) bool) error {
	inst, picked, err := s.loadPicked(ctx, named)
	if err != nil {
		return err
	}
	idle := func(entry config.DaemonSet) bool {
		record, recorded := inst.Records[entry.Key()]
		return !recorded || record.Released != "" || !applies(record)
	}
	if i := slices.IndexFunc(picked, idle); i >= 0 && len(named) > 0 {
		return fmt.Errorf("%s has nothing to %s; to change its template, change the ConfigMap", picked[i].Key(), verb)
	}
	switch picked = slices.DeleteFunc(slices.Clone(picked), idle); {
	case len(picked) == 0:
		return fmt.Errorf("no DaemonSet has anything to %s; see `status`", verb)
	case len(picked) > 1 && len(named) == 0:
		return errors.New("more than one DaemonSet has an unfinished release; name the one that you mean")
	}
	err = s.steer(ctx, picked, func(key config.Key) patch.Object {
		return patch.Object{names.Request: plan.Request{Verb: verb, Revision: inst.Records[key].Desired.ID}.String()}
	})
	if err != nil {
		return err
	}
	after, err := s.load(ctx)
	if err != nil {
		return err
	}
	for _, entry := range picked {
		meant := inst.Records[entry.Key()].Desired.ID
		record, recorded := after.Records[entry.Key()]
		if !recorded || record.Desired.ID != meant || (record.Proven.ID == meant) != (verb == plan.Promote) {
			return fmt.Errorf("the rollout of %s had moved on, and nothing was done; see `rollout history`", entry.Key())
		}
	}
	return s.confirm(picked, message)
}
