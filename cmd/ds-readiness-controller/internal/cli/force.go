package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"
	"k8s.io/client-go/util/workqueue"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/backoff"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/untaint"
)

// forced is what came of opening one node by hand.
type forced struct {
	wasGated           bool
	failure, lostEvent error
}

func gatedAmong(gate config.Gate, nodes []*view.Node) []*view.Node {
	return slices.DeleteFunc(slices.Clone(nodes), func(n *view.Node) bool { return !gate.Closes(&n.Node) })
}

// atRisk picks the open nodes that may be about to be gated again. If we cannot tell, that is all of them.
func (s *session) atRisk(ctx context.Context, inst installation, gate config.Gate, nodes []*view.Node) []*view.Node {
	// The settings may be unreadable, and the nodes show it too.
	if !gate.Regate.On() && !slices.ContainsFunc(nodes, func(n *view.Node) bool { return n.Marks.Regated != "" }) {
		return nil
	}
	open := slices.DeleteFunc(slices.Clone(nodes), func(n *view.Node) bool { return gate.Closes(&n.Node) || n.Marks.Suspended })
	if inst.Accepted == nil {
		return open
	}
	own, err := s.newOwnJudge(ctx, inst)
	if err != nil {
		return open
	}
	return slices.DeleteFunc(open, func(n *view.Node) bool { return own.decide(n).Cause == untaint.CauseReady })
}

// force opens nodes, and adds what came of each to outcomes. One failure stops no other node.
func (s *session) force(ctx context.Context, gate config.Gate, nodes []*view.Node, by string, outcomes map[string]forced) {
	const inFlight = 16
	var mu sync.Mutex
	workqueue.ParallelizeUntil(ctx, inFlight, len(nodes), func(i int) {
		node := nodes[i]
		removed, err := s.forceOpen(ctx, gate, node.Name)
		// The controller may have been faster, and has left the event then.
		outcome := forced{wasGated: removed || gate.Closes(&node.Node), failure: err}
		if removed {
			about := corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID}
			outcome.lostEvent = s.leaveEvent(ctx, about, names.EventOpened, "Removed the gate: "+by)
		}
		mu.Lock()
		defer mu.Unlock()
		outcomes[node.Name] = outcome
	})
}

func (s *session) summarize(ctx context.Context, gate config.Gate, nodes []*view.Node, outcomes map[string]forced) (opened, error) {
	result := opened{Opened: []string{}, Taint: gate.Taint.Key}
	var failed []string
	var failure, lostEvent error
	for _, node := range nodes {
		outcome, tried := outcomes[node.Name]
		switch lostEvent = cmp.Or(lostEvent, outcome.lostEvent); {
		case outcome.failure != nil || !tried && gate.Closes(&node.Node):
			failed, failure = append(failed, node.Name), cmp.Or(failure, outcome.failure, ctx.Err())
		case outcome.wasGated:
			result.Opened = append(result.Opened, node.Name)
		default:
			result.AlreadyOpen++
		}
	}
	s.remarkLostEvent(lostEvent)
	if failure != nil {
		return result, fmt.Errorf("cannot open %s (%s): %w", counted(len(failed), "node"), someOf(failed), failure)
	}
	return result, nil
}

// forceOpen reports whether it took the gate off the node.
func (s *session) forceOpen(ctx context.Context, gate config.Gate, name string) (removed bool, err error) {
	err = retry.RetryOnConflict(backoff.Conflicts(), func() error {
		node, err := existing(s.client.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{}))
		if err != nil || node == nil {
			return err
		}
		err = untaint.Force(ctx, s.client, gate, node)
		removed = err == nil && gate.Closes(node)
		return err
	})
	// The node was deleted after we read it.
	if apierrors.IsNotFound(err) {
		return false, nil
	}
	return removed, err
}

// asUser is for the end of an event's message. It is empty if the apiserver does not say who we are.
func (s *session) asUser(ctx context.Context) string {
	review, err := s.client.AuthenticationV1().SelfSubjectReviews().Create(ctx, &authenticationv1.SelfSubjectReview{}, metav1.CreateOptions{})
	if err != nil {
		return ""
	}
	return ", as user " + view.Line(review.Status.UserInfo.Username)
}

// leaveEvent does not use a recorder, which would still be sending when the command exits.
func (s *session) leaveEvent(ctx context.Context, about corev1.ObjectReference, reason, message string) error {
	now := metav1.Now()
	_, err := s.client.CoreV1().Events(cmp.Or(about.Namespace, metav1.NamespaceDefault)).Create(ctx, &corev1.Event{
		ObjectMeta: metav1.ObjectMeta{GenerateName: about.Name + "-"}, InvolvedObject: about, Source: corev1.EventSource{Component: names.Program},
		Type: corev1.EventTypeWarning, Reason: reason, Message: message, FirstTimestamp: now, LastTimestamp: now, Count: 1,
	}, metav1.CreateOptions{})
	return err
}

func (s *session) remarkLostEvent(err error) {
	if err != nil {
		s.remark("No event records this: %v", err)
	}
}
