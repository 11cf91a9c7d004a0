package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/rand"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// answerTimeout covers a change of leader.
const answerTimeout = 30 * time.Second

// steer annotates DaemonSets, and waits until the controller has acted on each request.
// The annotations go on the DaemonSet because the controller alone writes the state.
func (s *session) steer(ctx context.Context, keys []config.Key, annotations func(config.Key) patch.Object) error {
	for _, key := range keys {
		client := s.client.AppsV1().DaemonSets(key.Namespace)
		body := patch.Object{"metadata": patch.Object{"annotations": annotations(key)}}
		if _, err := client.Patch(ctx, key.Name, types.MergePatchType, patch.JSON(body), metav1.PatchOptions{}); err != nil {
			return err
		}
		err := pollUntil(ctx, answerTimeout, func(ctx context.Context) (bool, error) {
			ds, err := client.Get(ctx, key.Name, metav1.GetOptions{})
			return err == nil && ds.Annotations[names.Request] == "", err
		})
		if err != nil {
			return fmt.Errorf("the controller has not answered for %s (%w); the request stands until it runs, or until you remove the annotation %s", key, err, names.Request)
		}
	}
	return nil
}

func (s *session) confirm(keys []config.Key, message string) error {
	var done standings
	for _, key := range keys {
		done = append(done, standing{DaemonSet: key, Done: true, Message: message})
	}
	return s.print(done)
}

func (s *session) pause(ctx context.Context, named []string) error {
	_, picked, err := s.loadPicked(ctx, named)
	if err != nil {
		return err
	}
	if err := s.steer(ctx, keysOf(picked), func(config.Key) patch.Object { return patch.Object{names.Paused: "true"} }); err != nil {
		return err
	}
	return s.confirm(keysOf(picked), "paused")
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
	err = s.steer(ctx, keysOf(picked), func(key config.Key) patch.Object {
		annotations := patch.Object{names.Paused: nil}
		if record := inst.Records[key]; record.Halted() {
			annotations[names.Request] = plan.Request{Verb: plan.Resume, Revision: record.Target().ID}.String()
		}
		return annotations
	})
	if err != nil {
		return err
	}
	return s.confirm(keysOf(picked), "resumed")
}

// command is a request that is about one DaemonSet's release.
type command struct {
	verb plan.Verb
	// argue, if set, adds what the verb needs to know to the request.
	argue func(plan.Record, *plan.Request)
	done  string // what to print afterwards
	// revision is the one that the request is about, or nil if there is nothing to do.
	// Named is set if the user has named the DaemonSet.
	revision func(r plan.Record, named bool) *plan.Revision
	// hint says what to do if no DaemonSet was named, and none has anything to do.
	hint string
}

func (s *session) promote(ctx context.Context, named []string) error {
	return s.request(ctx, named, command{verb: plan.Promote, done: "promoted", revision: func(r plan.Record, _ bool) *plan.Revision {
		switch {
		case r.Candidate() != nil || r.Halted():
			return r.Target()
		case r.Rejected():
			return r.Desired
		default:
			return nil
		}
	}})
}

func (s *session) abort(ctx context.Context, named []string) error {
	return s.request(ctx, named, command{
		verb: plan.Abort, done: "aborted, and rolling back", hint: "to abort a release that is complete and still watched, name its DaemonSet",
		revision: func(r plan.Record, named bool) *plan.Revision {
			if r.Reversible() || named && r.Fallback() != nil {
				return r.Target()
			}
			return nil
		},
	})
}

func (s *session) retry(ctx context.Context, named []string) error {
	return s.request(ctx, named, command{
		verb: plan.Retry, done: "trying again", hint: "to try the skipped nodes of a complete rollout now, name its DaemonSet",
		revision: func(r plan.Record, named bool) *plan.Revision {
			switch {
			case r.Rejected() && r.Candidate() == nil && !r.Halted():
				return r.Desired
			case named || !r.Settled || r.Halted() || len(r.Findings) > 0:
				return r.Target()
			default:
				return nil
			}
		},
	})
}

func (s *session) skip(ctx context.Context, nodes, named []string) error {
	for _, node := range nodes {
		if _, err := s.client.CoreV1().Nodes().Get(ctx, node, metav1.GetOptions{}); err != nil {
			return fmt.Errorf("%w; `rollout skip` takes node names, and a DaemonSet's name with --daemonset", err)
		}
	}
	var done standings
	for _, node := range nodes {
		keys, err := s.send(ctx, named, command{
			verb: plan.Skip, hint: "for a complete rollout, name its DaemonSet with --daemonset",
			argue: func(_ plan.Record, request *plan.Request) { request.Node = node },
			revision: func(r plan.Record, named bool) *plan.Revision {
				if named || !r.Settled {
					return r.Target()
				}
				return nil
			},
		})
		if err != nil {
			return errors.Join(err, s.print(done))
		}
		// The first skip may end the rollout.
		named = []string{keys[0].String()}
		done = append(done, standing{DaemonSet: keys[0], Done: true, Message: "skipped node " + node})
	}
	return s.print(done)
}

func (s *session) request(ctx context.Context, named []string, c command) error {
	keys, err := s.send(ctx, named, c)
	if err != nil {
		return err
	}
	return s.confirmRequest(ctx, keys, c)
}

// confirmRequest also says what may yet keep the request from moving a pod.
func (s *session) confirmRequest(ctx context.Context, keys []config.Key, c command) error {
	inst, err := s.load(ctx)
	if slices.ContainsFunc(keys, func(key config.Key) bool { return inst.Records[key].Paused }) {
		s.remark("The rollout is paused, so no pod is replaced until `rollout resume`.")
	}
	closed := func(key config.Key) bool {
		entry, _ := inst.Input().Find(key)
		return !entry.Rollout.Staged().Windows.Open(time.Now())
	}
	if c.verb != plan.Abort && c.verb != plan.Undo && slices.ContainsFunc(keys, closed) {
		s.remark("The windows are closed, so no pod is replaced until one opens. To go on now, set `windows: []` in the ConfigMap.")
	}
	return errors.Join(err, s.confirm(keys, c.done))
}

// send names the revision that it saw, so that a request cannot hit a later one.
func (s *session) send(ctx context.Context, named []string, c command) ([]config.Key, error) {
	inst, picked, err := s.loadPicked(ctx, named)
	if err != nil {
		return nil, err
	}
	var keys []config.Key
	requests := map[config.Key]plan.Request{}
	for _, entry := range picked {
		key := entry.Key()
		record, managed := inst.managed(key)
		var revision *plan.Revision
		if managed {
			revision = c.revision(record, len(named) > 0)
		}
		switch {
		// The request would be about another revision than the user means.
		case revision != nil && c.verb != plan.Skip && daemon.AwaitsRollback(record, entry):
			return nil, errTemplateWaits(key)
		case revision != nil:
			keys = append(keys, key)
			request := plan.Request{Verb: c.verb, Revision: revision.ID, ID: rand.String(8)}
			if c.argue != nil {
				c.argue(record, &request)
			}
			requests[key] = request
		case len(named) == 0:
		case !managed:
			return nil, errNotManaged(key)
		default:
			return nil, fmt.Errorf("%s has nothing to %s: no release is unfinished or watched; to change its template, change the ConfigMap", key, c.verb)
		}
	}
	switch {
	case len(keys) == 0:
		return nil, fmt.Errorf("no DaemonSet has anything to %s; %s", c.verb, cmp.Or(c.hint, "see `status`"))
	case len(keys) > 1 && len(named) == 0:
		return nil, fmt.Errorf("more than one DaemonSet has something to %s (%s, %s); name the one that you mean", c.verb, keys[0], keys[1])
	}
	if err := s.steer(ctx, keys, func(key config.Key) patch.Object { return patch.Object{names.Request: requests[key].String()} }); err != nil {
		return nil, err
	}
	after, err := s.load(ctx)
	if err != nil {
		return nil, err
	}
	for _, key := range keys {
		switch after.Records[key].Answered {
		case requests[key].ID:
		case inst.Records[key].Answered:
			return nil, fmt.Errorf("the rollout of %s had moved on, and nothing was done; see `rollout history`", key)
		default:
			return nil, fmt.Errorf("another command steered %s at the same time, so this one may or may not have been done; see `status`", key)
		}
	}
	return keys, nil
}

func errTemplateWaits(key config.Key) error {
	return fmt.Errorf("the new template of %s waits for a rollback; to give it up, take it out of the ConfigMap; "+
		"to start it now, run `rollout pause`, and `rollout resume` once `status` shows its revision", key)
}

// restart marks the DaemonSets as `kubectl rollout restart` does, and waits until the controller has started their releases.
func (s *session) restart(ctx context.Context, named []string) error {
	inst, picked, err := s.loadPicked(ctx, named)
	if err != nil {
		return err
	}
	keys := keysOf(picked)
	for _, entry := range picked {
		switch record, managed := inst.managed(entry.Key()); {
		case !managed:
			return errNotManaged(entry.Key())
		case entry.Rollout.Staged().Paced() && record.InRollback() && record.Rejected() && !record.Paused && !s.justPaused(ctx, entry.Key()):
			return fmt.Errorf("%s is rolling back, and a restart would leave the rejected revision on its nodes until their turn; "+
				"wait for the rollback, or, if you accept that, run `rollout pause` first", entry.Key())
		}
	}
	for _, key := range keys {
		// Only a later time counts as a restart, and this machine's clock may be behind.
		at := view.Latest(time.Now(), daemon.LastRestart(inst.Records[key]).Add(time.Second)).Truncate(time.Second)
		template := patch.Object{"metadata": patch.Object{"annotations": patch.Object{names.RestartedAt: at.UTC().Format(time.RFC3339)}}}
		body := patch.JSON(patch.Object{"spec": patch.Object{"template": template}})
		if _, err := s.client.AppsV1().DaemonSets(key.Namespace).Patch(ctx, key.Name, types.MergePatchType, body, metav1.PatchOptions{}); err != nil {
			return err
		}
		err := pollUntil(ctx, answerTimeout, func(ctx context.Context) (bool, error) {
			now, err := s.load(ctx)
			record, recorded := now.Records[key]
			return recorded && !daemon.LastRestart(record).Before(at), err
		})
		if err != nil {
			return fmt.Errorf("the controller has not answered for %s (%w); the restart starts when it runs", key, err)
		}
	}
	if slices.ContainsFunc(keys, func(key config.Key) bool { return inst.Records[key].Rejected() }) {
		return s.confirm(keys, "restarting; `status` follows it, as `rollout status` fails while a template stands rejected")
	}
	return s.confirm(keys, "restarting; `rollout status` follows it")
}

// justPaused is for a pause that the controller has yet to record: `rollout pause` does not wait for that.
func (s *session) justPaused(ctx context.Context, key config.Key) bool {
	ds, err := s.client.AppsV1().DaemonSets(key.Namespace).Get(ctx, key.Name, metav1.GetOptions{})
	return err == nil && ds.Annotations[names.Paused] == "true"
}

func errNotManaged(key config.Key) error {
	return fmt.Errorf("the controller does not manage %s: it has been released, or is blocked; see `status`", key)
}

func keysOf(daemonSets []config.DaemonSet) []config.Key {
	keys := make([]config.Key, len(daemonSets))
	for i, entry := range daemonSets {
		keys[i] = entry.Key()
	}
	return keys
}
