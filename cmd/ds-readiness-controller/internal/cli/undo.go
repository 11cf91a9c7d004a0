package cli

import (
	"context"
	"fmt"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// undo takes one DaemonSet back to an earlier revision: to, or if that is empty the one before.
func (s *session) undo(ctx context.Context, named []string, to plan.RevisionID) error {
	inst, picked, err := s.loadPicked(ctx, named)
	if err != nil {
		return err
	}
	if len(picked) > 1 {
		return fmt.Errorf("`rollout undo` is for one DaemonSet; name one of %s", joined(keysOf(picked)))
	}
	key := picked[0].Key()
	record, managed := inst.managed(key)
	if !managed {
		return errNotManaged(key)
	}
	if daemon.AwaitsRollback(record, picked[0]) {
		return errTemplateWaits(key)
	}
	earlier, err := s.earlierRevision(ctx, picked[0], record, to)
	if err != nil {
		return err
	}
	return s.request(ctx, []string{key.String()}, command{
		verb:     plan.Undo,
		done:     fmt.Sprintf("going back to revision %s (%s), until its template in the ConfigMap changes; `status` follows it", earlier.ID, strings.Join(earlier.Images(), ", ")),
		argue:    func(_ plan.Record, request *plan.Request) { request.To = earlier.ID },
		revision: func(plan.Record, bool) *plan.Revision { return record.Target() },
	})
}

// earlierRevision finds the revision to return to, and makes sure that the apiserver would still take it.
func (s *session) earlierRevision(ctx context.Context, entry config.DaemonSet, record plan.Record, to plan.RevisionID) (*plan.Revision, error) {
	key := entry.Key()
	live, err := s.client.AppsV1().DaemonSets(key.Namespace).Get(ctx, key.Name, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	revisions, err := daemon.ListRevisions(ctx, s.client, live)
	if err != nil {
		return nil, err
	}
	earlier, err := chooseEarlier(record, daemon.StoredRevisions(live, revisions), to)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", key, err)
	}
	manifest := entry.Manifest.DeepCopy()
	manifest.Spec.Template = earlier.Template
	if _, err := daemon.Render(ctx, s.client, manifest, live); err != nil {
		return nil, fmt.Errorf("%s cannot go back to revision %s: %w", key, earlier.ID, err)
	}
	return earlier, nil
}

func chooseEarlier(record plan.Record, stored []*plan.Revision, to plan.RevisionID) (*plan.Revision, error) {
	known := slices.DeleteFunc(append([]*plan.Revision{record.Proven, record.Previous}, stored...), func(r *plan.Revision) bool { return r == nil })
	var choices []string
	for _, revision := range known {
		choice := fmt.Sprintf("%s (%s)", revision.ID, strings.Join(revision.Images(), ", "))
		switch {
		case !record.MayUndoTo(revision.ID):
		case revision.ID == to:
			return revision, nil
		case !slices.Contains(choices, choice):
			choices = append(choices, choice)
		}
	}
	advice := "put the template that you want in the ConfigMap"
	if choices != nil {
		advice = "--to can be " + strings.Join(choices, ", ")
	}
	switch {
	case to == "" && record.UndoTarget(stored) != nil:
		return record.UndoTarget(stored), nil
	case to == "":
		return nil, fmt.Errorf("no earlier revision is stored that was proven and not rolled back; %s", advice)
	case to == record.Target().ID:
		return nil, fmt.Errorf("revision %s is the current one; %s", to, advice)
	case !record.MayUndoTo(to):
		return nil, fmt.Errorf("revision %s was rolled back; %s", to, advice)
	default:
		return nil, fmt.Errorf("revision %s was never proven, or its ControllerRevision is gone; %s", to, advice)
	}
}
